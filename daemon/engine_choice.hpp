#pragma once

#include <functional>
#include <memory>
#include <string>

#include "device/engine.hpp"
#include "device/gpu.hpp"

namespace agentgpu::daemon {

enum class EngineWish { kAuto, kCuda, kCpu };

struct EngineChoice {
  std::unique_ptr<device::Engine> engine;
  std::string reason;
};

using OpenGpu = std::function<std::shared_ptr<device::Gpu>()>;

// kAuto takes the CPU if the GPU won't do; kCuda throws instead.
EngineChoice choose_engine(EngineWish wish, const device::Settings& settings, const OpenGpu& open_gpu);

}  // namespace agentgpu::daemon

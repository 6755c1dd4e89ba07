// Chooses between the GPU and the CPU engine.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "daemon/engine/self_test.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/gpu.hpp"
#include "device/cuda/tuning.hpp"

namespace agentgpu::daemon {

enum class RequestedEngine { kAuto, kCuda, kCpu };

struct EngineChoice {
  std::unique_ptr<device::Backend> backend;
  std::string reason;
};

using OpenGpu = std::function<std::shared_ptr<device::Gpu>()>;

// As `--gpu-without` takes them.
const std::map<std::string, bool device::Tuning::*>& tuning_names();

// kAuto takes the CPU if the GPU won't do; kCuda throws instead.
EngineChoice choose_engine(RequestedEngine requested, const OpenGpu& open_gpu, const EngineUse& use = {},
                           std::chrono::milliseconds patience = device::kGpuPatience);

}  // namespace agentgpu::daemon

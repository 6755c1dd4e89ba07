#pragma once

#include <optional>
#include <string>

#include "daemon/engine_choice.hpp"

namespace agentgpu::daemon {

struct Options {
  std::string socket;
  EngineWish engine = EngineWish::kAuto;
  std::optional<int> engine_cpu;
  device::Settings settings;
};

// Starts, serves until `stop_fd` is readable, and cleans up. Throws if it can't start, or the engine fails.
void run_daemon(const Options& options, const OpenGpu& open_gpu, int stop_fd);

}  // namespace agentgpu::daemon

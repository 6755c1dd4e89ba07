#pragma once

#include "daemon/engine/engine_choice.hpp"

namespace agentgpu::daemon {

// All of agentgpud but its GPU. Returns the exit code or, after the GPU has failed, replaces the process.
int run_command(int argc, char** argv, const OpenGpu& open_gpu);

}  // namespace agentgpu::daemon

// The agentgpud command: flags, signals and exit codes around `run_daemon`.
#pragma once

#include "daemon/engine/engine_choice.hpp"

namespace agentgpu::daemon {

// Returns the exit code or, after the GPU has failed, replaces the process. Tests pass in an emulated GPU.
int run_command(int argc, char** argv, const OpenGpu& open_gpu);

}  // namespace agentgpu::daemon

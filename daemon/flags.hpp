#pragma once

#include <optional>

#include "daemon/daemon.hpp"

namespace agentgpu::daemon {

// Returns an exit code if the daemon is not to run: after --help, or a mistake that it has reported.
std::optional<int> read_flags(int argc, char** argv, Options& options);

}  // namespace agentgpu::daemon

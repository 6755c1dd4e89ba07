// Reads agentgpud's command line and its config file.
#pragma once

#include <optional>

#include "daemon/daemon.hpp"
#include "daemon/log.hpp"

namespace agentgpu::daemon {

struct Flags {
  Options options;
  Level log_level = Level::kInfo;
  bool check_config = false;
  bool until_stdin_closes = false;
};

// Returns an exit code if the daemon is not to run: after --help, or a mistake that it has reported.
// Throws for a mistake in the config file.
std::optional<int> read_flags(int argc, char** argv, Flags& flags);

}  // namespace agentgpu::daemon

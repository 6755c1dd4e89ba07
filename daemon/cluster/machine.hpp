// A daemon in a cluster. It relays its clients to the leader, and takes its turn at leading.
#pragma once

#include "daemon/daemon.hpp"

namespace agentgpu::daemon {

// As `run_daemon`. It throws if it can't reach the database at first, and waits out any later outage.
void run_machine(const Options& options, const OpenGpu& open_gpu, int stop_fd);

}  // namespace agentgpu::daemon

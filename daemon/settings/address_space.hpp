// Fits the session table into `ulimit -v`. The table reserves all the address space that it could ever use.
#pragma once

#include "daemon/daemon.hpp"

namespace agentgpu::daemon {

// Shrinks a table of the default size until it fits, and logs that. Throws if a size that the user gave
// doesn't fit. Call it before other threads allocate.
void fit_address_space(Options& options);

}  // namespace agentgpu::daemon

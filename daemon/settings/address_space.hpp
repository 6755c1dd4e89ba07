// Living within `ulimit -v`. The session table reserves all that it could ever use, and that counts.
#pragma once

#include "daemon/daemon.hpp"

namespace agentgpu::daemon {

// Under a limit, makes a default table small enough and logs that, or throws if the size was asked for. Call
// it before threads allocate.
void fit_address_space(Options& options);

}  // namespace agentgpu::daemon

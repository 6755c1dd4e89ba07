// Copies the state of a running daemon, all from one moment.
#pragma once

#include <string>

#include "journal/disk.hpp"

namespace agentgpu::ctl {

// The copy is on disk when this returns, and the daemon is free again. If the daemon goes away, this throws
// agentgpu::Error, and may be called again with the same folder.
void take_snapshot(const std::string& socket, journal::Disk& to);

}  // namespace agentgpu::ctl

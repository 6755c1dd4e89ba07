// The runs of the Python package that nobody carries out.
#pragma once

#include <set>
#include <string>

namespace agentgpu::ctl {

// The keys of the runs and chats that have an orphan among their sessions. A run that only waits has none.
std::set<std::string> orphaned_runs(const std::string& socket);

}  // namespace agentgpu::ctl

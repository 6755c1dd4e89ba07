// From what the user asked for to loads of events.
#pragma once

#include <cstdint>

#include "ctl/plan/load.hpp"
#include "ctl/plan/options.hpp"

namespace agentgpu::ctl::plan {

// Reads the files, and says on standard error what it skipped. A generated load may have no events.
// Throws `UsageError` for options that contradict each other.
Load make_load(const LoadOptions& options, uint32_t sessions);

}  // namespace agentgpu::ctl::plan

// From the flags of `runs` to a filter for the table of runs.
#pragma once

#include <string>

#include "agentgpu/agentgpu_runs.hpp"
#include "ctl/runs/commands.hpp"

namespace agentgpu::ctl::runs {

// Throws `UsageError`.
RunFilter filter_for(const ListOptions& wanted);

// For `--after`, to go on with the rows that follow this one.
std::string cursor_after(const RunRow& row);

}  // namespace agentgpu::ctl::runs

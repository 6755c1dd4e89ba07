// Checks an approver's edits against a tool's JSON Schema (draft 2020-12), as the Python package does.
//
// It knows the keywords that type hints give. It never passes a value that it can't check in full.
#pragma once

#include <string>

#include "ctl/runs/records.hpp"

namespace agentgpu::ctl::runs {

// The first thing that is wrong with `value`, or "". Throws `std::invalid_argument` if that can't be told.
std::string problem_with(const Record& value, const Record& schema);

}  // namespace agentgpu::ctl::runs

// Which recorded routes may share a cohort.
#pragma once

#include <string>
#include <vector>

#include "ctl/plan/options.hpp"

namespace agentgpu::ctl::plan {

// Gives each route the name of its group: itself, its class, or the route that a program's rules for it are
// compiled to. Throws if one has none.
std::vector<std::string> group_names(const LoadOptions& options, std::vector<std::string> routes);

}  // namespace agentgpu::ctl::plan

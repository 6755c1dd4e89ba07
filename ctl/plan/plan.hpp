// `agentgpuctl plan`: how much of a workload could run in cohorts, and whether a GPU would pay.
#pragma once

#include <string>

#include "ctl/commands.hpp"
#include "ctl/plan/options.hpp"

namespace agentgpu::ctl::plan {

struct PlanOptions {
  LoadOptions load;
  Sweep sweep;
  std::string report;  // Empty for none.
};

int run_plan(const Options& options, const PlanOptions& plan);

}  // namespace agentgpu::ctl::plan

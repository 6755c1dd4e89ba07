// `agentgpuctl plan`: how much of a workload could run in cohorts, and whether a GPU would pay.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ctl/commands.hpp"
#include "ctl/plan/options.hpp"

namespace agentgpu::ctl::plan {

// Each combination is a `Setting`.
struct Sweep {
  static constexpr size_t kSettingsMax = 1000;

  std::vector<uint32_t> sessions{Setting().sessions};
  std::vector<uint32_t> min_batch{Setting().min_batch};
  std::vector<int64_t> deadline_ns{Setting().deadline_ns};
};

struct PlanOptions {
  LoadOptions load;
  Sweep sweep;
  std::string report;  // Empty for none.
};

int run_plan(const Options& options, const PlanOptions& plan);

}  // namespace agentgpu::ctl::plan

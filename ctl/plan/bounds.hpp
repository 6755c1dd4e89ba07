// How many of a load's events could run in cohorts. docs/gpu/plan.md has the full definitions.
#pragma once

#include <cstdint>
#include <vector>

#include "ctl/plan/load.hpp"

namespace agentgpu::ctl::plan {

// Numbers of events.
struct Bounds {
  uint64_t fixed;  // F: with windows that are fixed in advance.
  uint64_t exact;  // P*: under the best schedule.
  uint64_t upper;  // U: those that could be in some cohort, each taken by itself.
};

// `min_batch` is at least 1. With a deadline of 0 the fixed windows are empty.
Bounds solve(const Load& load, uint32_t min_batch, int64_t deadline_ns);
std::vector<Bounds> solve_each_route(const Load& load, uint32_t min_batch, int64_t deadline_ns);

}  // namespace agentgpu::ctl::plan

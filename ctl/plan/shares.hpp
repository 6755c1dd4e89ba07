// How many of a load's events could run in cohorts. docs/cohorts.md defines the three.
#pragma once

#include <cstdint>

#include "ctl/plan/load.hpp"

namespace agentgpu::ctl::plan {

// Numbers of events.
struct Bounds {
  uint64_t fixed;  // F
  uint64_t exact;  // P*
  uint64_t upper;  // U
};

Bounds solve(const Load& load, uint32_t min_batch, int64_t deadline_ns);

}  // namespace agentgpu::ctl::plan

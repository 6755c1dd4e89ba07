// Counts each route's cohorts and steps, for the status page.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

// One lane for each route. The sums stay with the team and the host gets copies: a GPU's read of host memory
// would stall it.
template <typename Team>
AGENTGPU_LANE void count_cohort(const Shard& shard, uint32_t route, uint32_t size) {
  shm::RouteCounters& sums = shard.route_counters[route];
  shm::RouteCounters& shown = shard.counters->routes[route];
  Team::poke(shown.cohorts, ++sums.cohorts);
  Team::poke(shown.steps, sums.steps += size);
  if (size > sums.largest) Team::poke(shown.largest, sums.largest = size);
}

}  // namespace agentgpu::device

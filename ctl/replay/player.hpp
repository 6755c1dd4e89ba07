// Sends a load's events at their times, whether or not earlier ones are answered, and checks all that
// comes back.
#pragma once

#include <cstdint>

#include "ctl/harness/harness.hpp"
#include "ctl/plan/load.hpp"
#include "ctl/replay/script.hpp"

namespace agentgpu::ctl::replay {

struct Percentiles {
  int64_t p50_ns = 0;
  int64_t p99_ns = 0;
  int64_t max_ns = 0;
};

struct Outcome {
  shm::Ledger::Entries ledger{};
  // These three count from the time that the load gives an event.
  Percentiles latency;         // To reading its decision.
  Percentiles lag;             // To submitting it.
  uint64_t answered_late = 0;  // Those whose latency is above the deadline.
  int64_t cpu_ns = 0;
};

// Enough that the events which may wait at one time leave their rings half empty.
uint32_t clients_for(const plan::Load& load, int64_t deadline_ns);

// The harness was made from `setup`, with the script's program. Throws at the first thing that is wrong.
Outcome play(harness::Harness& harness, const harness::Setup& setup, const plan::Load& load,
             const Script& script);

}  // namespace agentgpu::ctl::replay

// What an event costs the CPU engine on this machine.
#pragma once

#include <cstdint>

namespace agentgpu::ctl::plan {

struct StepCost {
  double cpu_ns;
  uint32_t sessions;  // That were live.
};

// Runs the real scheduler for a moment, in full rounds, with about that many sessions of `tool_loop`.
StepCost measure_step_cost(uint32_t sessions);

}  // namespace agentgpu::ctl::plan

// `agentgpuctl replay`: how much of what `plan` allows the real scheduler achieves.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ctl/commands.hpp"
#include "ctl/plan/options.hpp"
#include "shm/limits.hpp"

namespace agentgpu::ctl {

struct ReplayOptions {
  plan::LoadOptions load;
  plan::Sweep sweep;  // Each setting is replayed under each policy.
  std::vector<std::string> policies{"cohort"};
  uint32_t max_batch = limits::kCohort;
  std::string clock = "virtual";
  std::string engine = "auto";
  uint32_t clients = 0;  // As many as the load needs.
};

int run_replay(const Options& options, const ReplayOptions& replay);

}  // namespace agentgpu::ctl

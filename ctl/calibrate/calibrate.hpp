// `agentgpuctl calibrate PROGRAM`: from what size of cohort the GPU beats the CPU.
#pragma once

#include <cstdint>
#include <string>

#include "ctl/commands.hpp"

namespace agentgpu::ctl {

struct CalibrateOptions {
  static constexpr uint32_t kRepeatsMax = 10'000;

  std::string program;
  std::string engine = "auto";
  uint32_t repeats = 31;
};

int run_calibrate(const Options& options, const CalibrateOptions& calibrate);

}  // namespace agentgpu::ctl

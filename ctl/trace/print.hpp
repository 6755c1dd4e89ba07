// `agentgpuctl trace`.
#pragma once

#include <string>
#include <vector>

#include "ctl/commands.hpp"

namespace agentgpu::ctl {

struct TraceOptions {
  std::vector<std::string> files;
};

int run_trace(const Options& options, const TraceOptions& trace);

}  // namespace agentgpu::ctl

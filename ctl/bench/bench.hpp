// `agentgpuctl bench`: the event rate and the round trip of a running daemon.
#pragma once

#include <cstdint>
#include <string>

namespace agentgpu::ctl {

struct BenchOptions {
  std::string socket;
  uint32_t sessions = 1'000'000;
  double seconds = 5;  // Of measuring. Opening and closing the sessions come on top.
  bool json = false;
};

// Prints the figures and returns the exit code. Throws `agentgpu::Error` if there is no daemon or
// `seconds` is out of range, and `std::runtime_error` if there is no room for the sessions or a decision is
// wrong.
int run_bench(const BenchOptions& options);

}  // namespace agentgpu::ctl

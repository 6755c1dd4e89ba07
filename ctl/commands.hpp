// The commands of agentgpuctl. Each prints its answer and returns the exit code, or throws.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace agentgpu::ctl {

enum ExitCode : uint8_t { kDone, kFailed, kWrongUsage, kNoDaemon };

// What every command takes.
struct Options {
  std::string socket;  // Empty for the default one.
  bool json = false;
};

struct DemoOptions {
  std::string trace;  // Empty for the seeded workload.
  std::string program = "tool_loop";
  std::string engine = "auto";
  uint32_t sessions = 100'000;
  uint32_t clients = 4;
  uint64_t seed = 1;
};

int run_status(const Options& options);
int run_check(const Options& options, const std::string& file);
int run_load(const Options& options, const std::string& file);
int run_send(const Options& options);
int run_simulate(const std::vector<std::string>& files);
int run_session(const Options& options, const std::string& key);
int run_demo(const Options& options, const DemoOptions& demo);

}  // namespace agentgpu::ctl

// The commands of agentgpuctl. Each prints its answer and returns the exit code, or throws.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::ctl {

enum ExitCode : uint8_t { kDone, kFailed, kWrongUsage, kNoDaemon };

inline ExitCode exit_code_of(const Error& error) {
  return error.code() == AGENTGPU_ERROR_NO_DAEMON || error.code() == AGENTGPU_ERROR_CLOSED ? kNoDaemon
                                                                                           : kFailed;
}

// Wrong usage that the parser can't see.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// What every command takes.
struct Options {
  std::string socket;  // Empty for the default one.
  bool json = false;
  std::optional<std::string> folder = {};
  std::optional<std::string> user = {};
};

struct DemoOptions {
  std::string trace;  // Empty for the seeded workload.
  std::string program = "tool_loop";
  std::string engine = "auto";
  uint32_t sessions = 100'000;
  uint32_t clients = 4;
  uint64_t seed = 1;
  bool is_untimed = false;
};

struct DrainOptions {
  int64_t timeout_ns = INT64_MAX;
  std::vector<std::string> ignored = {"budget", "rate", "claim"};
  bool no_wait = false;
  bool cancel = false;
};

int run_status(const Options& options);
int run_check(const Options& options, const std::string& file);
int run_load(const Options& options, const std::string& file);
int run_send(const Options& options);
int run_simulate(const std::vector<std::string>& files);
int run_unload(const Options& options, const std::string& program);
int run_drain(const Options& options, const DrainOptions& drain);
int run_verify(const Options& options, const std::string& path);
int run_salvage(const Options& options, const std::string& path, const std::string& new_folder);
int run_backup(const Options& options, const std::string& new_folder);
int run_demo(const Options& options, const DemoOptions& demo);

}  // namespace agentgpu::ctl

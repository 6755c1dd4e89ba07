// The commands that look into sessions: session, sessions, budgets, tail and history.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ctl/commands.hpp"

namespace agentgpu::ctl {

struct Filter {
  std::optional<std::string> program;
  std::optional<std::string> state;
  std::string prefix;
  std::optional<int64_t> older_than_ns;
  std::optional<int64_t> newer_than_ns;
  bool ownerless = false;
  bool orphans = false;
};

struct SessionsOptions {
  static constexpr uint32_t kTerminalPage = 50;

  Filter filter;
  std::optional<uint32_t> limit;
  uint64_t after = 0;
  bool only_count = false;
};

struct TailOptions {
  Filter filter;
  std::optional<std::string> key;
  std::optional<uint32_t> limit;
};

struct HistoryOptions {
  static constexpr uint32_t kLimitMax = 1'000'000;

  std::string key;
  std::optional<std::string> state_dir;
  uint32_t limit = 1000;
};

int run_session(const Options& options, const std::string& key);
int run_sessions(const Options& options, const SessionsOptions& sessions);
int run_budgets(const Options& options);
int run_tail(const Options& options, const TailOptions& tail);
int run_history(const Options& options, const HistoryOptions& history);

}  // namespace agentgpu::ctl

// The commands for Python's agents and flows: runs, run, approvals, approve, deny, signal and cancel.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ctl/commands.hpp"

namespace agentgpu::ctl::runs {

// All as they were typed.
struct ListOptions {
  std::optional<std::string> key, agent, ending, since, until, after, sum;
  std::vector<std::string> labels;
  std::optional<uint32_t> limit;
  bool is_under_way = false;
  bool is_orphaned = false;
};

struct ShowOptions {
  std::string key;
  std::optional<std::string> report;
};

struct AnswerOptions {
  std::string id;
  std::optional<std::string> by, arguments;
  std::string reason;
};

struct SignalOptions {
  std::string key, name;
  std::string value = "null";
  std::optional<std::string> id;
};

class PrivateFile;

// Throws for a folder whose payloads the daemon doesn't have yet. To add any would keep them out.
void check_folder(const Options& options);

int list(const Options& options, const ListOptions& wanted);
int show(const Options& options, const std::string& key, PrivateFile* report);
int list_approvals(const Options& options, const std::optional<std::string>& key);
int approve(const Options& options, const AnswerOptions& answer);
int deny(const Options& options, const AnswerOptions& answer);
int send_signal(const Options& options, const SignalOptions& signal);
int cancel(const Options& options, const std::string& key);

}  // namespace agentgpu::ctl::runs

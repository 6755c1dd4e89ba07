// Ties the sessions of tool calls and sub-agents to their tools and runs, which their keys don't name.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace agentgpu::ctl::runs {

class DaemonLink;

// The keys of the calls that wait for approval in a run and in those nested in it.
std::vector<std::string> asking_calls(DaemonLink& link, const std::string& key);

struct CallOrigin {
  // `refund, of the run "order-17"`, safe on a terminal.
  [[nodiscard]] std::string phrase() const;

  std::string tool;
  std::string key;  // Of the outermost run.
};

// When first asked about such a key, it reads the last reply of each agent that is waiting for its tools, and
// a few records of each flow.
class CallIndex {
 public:
  explicit CallIndex(std::string socket) : socket_(std::move(socket)) {}

  // None for other keys, and if the run's records are not in the daemon's store.
  std::optional<CallOrigin> find(std::string_view session_key);

 private:
  void read();
  void read_agents(DaemonLink& link, std::span<const std::string> keys);
  void read_flows(DaemonLink& link, std::span<const std::string> keys, std::span<const std::string> ids);

  std::string socket_;
  bool has_read_ = false;
  std::unordered_map<std::string, CallOrigin> by_id_;  // With the key of the direct caller.
};

}  // namespace agentgpu::ctl::runs

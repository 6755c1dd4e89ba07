// A row of the table of runs, with what the sessions say of it. It is the Python package's `RunInfo`.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agentgpu/agentgpu_runs.hpp"
#include "ctl/output/json.hpp"
#include "ctl/runs/daemon_link.hpp"

namespace agentgpu::ctl::runs {

struct ListedRun {
  // Its ending, or else its state.
  [[nodiscard]] const std::string& status() const { return row.ending.empty() ? state : row.ending; }
  // Until now, if it is under way.
  [[nodiscard]] int64_t length_ms() const {
    return (row.ending.empty() ? date_ms() : row.ended_ms) - row.began_ms;
  }
  [[nodiscard]] Json json() const;

  RunRow row;
  std::string state;  // starting, running, waiting, orphaned, lost or ended.
};

class RunLister {
 public:
  explicit RunLister(DaemonLink& link) : link_(link) {}

  // Newest first. A `limit` of 0 lists all.
  std::vector<ListedRun> page(const RunFilter& filter, int64_t limit);
  // Of a run that is under way, and has this session.
  std::string state_of(const std::string& key, const SessionView& session);

 private:
  ListedRun without_session(RunRow row);

  DaemonLink& link_;
  std::optional<std::set<std::string>> orphaned_;  // Read when first needed.
};

// Counts stop at the largest integer.
void add_to(agentgpu_usage& total, const agentgpu_usage& usage);

// The table's texts have the bytes C0 80 for a NUL.
std::string with_nuls(std::string text);

}  // namespace agentgpu::ctl::runs

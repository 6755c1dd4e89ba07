// A listing or a sum of runs, which goes on in small steps, between which others may write.
//
// It walks the index's lists of the filter's terms together, newest first, and lets each list skip ahead to
// where the others are. So it takes a few steps for each run in the shortest list at most.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "store/run_index.hpp"
#include "store/store.hpp"

namespace agentgpu::store {

class RunQuery {
 public:
  // The arguments after `space` are those of a kListRuns or a kSumRuns.
  RunQuery(Id space, shm::Operation kind, std::string_view key, std::string_view name, std::string_view data,
           int64_t number);

  // Goes on until it is over, which it returns, or until `is_full`. A sum answers with what it has added
  // since the last call.
  using Answer = std::function<void(shm::Finding, const Store::Payload&)>;
  bool advance(Store& store, const std::function<bool()>& is_full, const Answer& answer);

 private:
  // Takes one step, which may find a row.
  std::optional<RunRow> step(Store& store);
  [[nodiscard]] bool matches(const RunRow& row) const;
  [[nodiscard]] std::string group_of(const RunRow& row) const;

  Id space_;
  std::string key_;
  std::string agent_;
  std::string ending_;
  std::string labels_;
  shm::RunFilter filter_;
  std::optional<shm::Grouping> grouping_;
  std::string label_;

  std::vector<Term> terms_;
  size_t next_term_ = 0;
  Position candidate_;
  size_t agreeing_ = 0;  // The lists that are known to have the candidate.
  int64_t wanted_;       // It is over at 0.
};

}  // namespace agentgpu::store

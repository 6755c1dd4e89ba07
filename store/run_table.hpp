// Writes the table of runs, and keeps its index and the namespaces' counts in step.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "store/run_row.hpp"
#include "store/store.hpp"

namespace agentgpu::store {

// A key has a row for each turn. Only its last one can change.
class RunTable {
 public:
  explicit RunTable(Store& store) : store_(store) {}

  // Adds the row, or opens the last one again if that is of the same turn.
  void begin(RunRow row);
  void end(Id space, std::string_view key, std::string_view ending, const shm::RunEnd& end,
           std::string_view reason, int64_t at_ms);
  void touch(Id space, std::string_view key, int64_t now_ms);
  // For a key that has been forgotten.
  void keep_until(Id space, std::string_view key, int64_t expires_ms);

  // Removes a few of a key's rows, oldest first, and none after `last`. Returns whether any of those is left.
  bool remove_some(Id space, std::string_view key, Position last = kLastPosition);

  // Each removes a few rows, and returns false if it has found none to remove.
  bool expire(int64_t now_ms);
  // The oldest that have outlived their key.
  bool evict(Id space);
  // With the last of a key's rows, this one forgets the key.
  bool forget_idle(Id space, int64_t before_ms);

 private:
  // A few rows of the key that has this one, and none after it. Returns false if there is no id.
  bool remove_through(std::optional<Id> id);
  // None if the key has been forgotten since.
  std::optional<RunRow> last_of(Id space, std::string_view key);
  // Either may be null.
  void replace(const RunRow* before, const RunRow* after);

  Store& store_;
};

}  // namespace agentgpu::store

// The store's background work, done in bounded steps. It removes garbage and expired keys, and purges
// forgotten data from the store's files and the journal's.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "store/store.hpp"

namespace agentgpu::store {

class Housekeeping {
 public:
  // A purge compacts the journal, so there is at most one in this time.
  static constexpr int64_t kPurgePeriodMs = 30'000;

  // `wake_journal` has the engine's thread look at the pairing.
  Housekeeping(Store& store, std::function<void()> wake_journal)
      : store_(store), wake_journal_(std::move(wake_journal)) {}

  // Does a bounded part of what is due, and leaves it to be committed. Returns when to call it again, in ms
  // from now. `now_ms` is the date.
  int64_t advance(int64_t now_ms);

  // For a daemon that stops: does the next purge at once. Returns whether that is over.
  bool purge_now(int64_t now_ms);

 private:
  [[nodiscard]] bool awaits_journal() const;
  [[nodiscard]] bool is_purged() const;
  int64_t advance_purge(int64_t now_ms);

  Store& store_;
  std::function<void()> wake_journal_;
  int64_t expired_at_ms_ = 0;
  int64_t purged_at_ms_ = 0;
  std::optional<int64_t> deleted_since_ms_;
  uint64_t purges_asked_for_ = 0;  // `Store::purges_owed` when the journal was last asked.
};

}  // namespace agentgpu::store

// Ties a state folder's journal to its payload store. Each records how far the other had come, so that a
// journal and a store from different folders or different times are detected.
#pragma once

#include <atomic>
#include <cstdint>

namespace agentgpu::journal {

// What the journal or the store has recorded of the pair. A journal that never had a store has only `blocks`.
struct StorePosition {
  uint64_t folder = 0;  // Random, and never changed.
  uint64_t start = 0;   // Random for each start of a daemon, to tell apart copies that have diverged.
  uint64_t store_commits = 0;
  uint64_t blocks = 0;
};

// Shared by the engine's thread and the store's. Each count is raised once it is on disk, and before any
// client can hear of that.
struct Pairing {
  uint64_t folder = 0;
  uint64_t start = 0;
  std::atomic<uint64_t> store_commits = 0;
  std::atomic<uint64_t> blocks = 0;

  // The store raises `purges_wanted` to ask for a compaction, which drops the keys of closed sessions from
  // the journal's files. `purges_done` catches up when that is over.
  std::atomic<uint64_t> purges_wanted = 0;
  std::atomic<uint64_t> purges_done = 0;
};

}  // namespace agentgpu::journal

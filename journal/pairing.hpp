// What ties a state folder's journal to its payload store. Each half notes how far the other had come, so a
// half from another folder or another moment is found out.
#pragma once

#include <atomic>
#include <cstdint>

namespace agentgpu::journal {

// What one half says of the pair. A journal that has never had a store has only `blocks`.
struct Mark {
  uint64_t folder = 0;  // Random, and for good.
  uint64_t start = 0;   // Random for each start of a daemon, so that copies which went on apart differ.
  uint64_t store_commits = 0;
  uint64_t blocks = 0;
};

// Between the engine's thread and the store's. Each count is raised once it is on disk, and before any client
// can hear of that.
struct Pairing {
  uint64_t folder = 0;
  uint64_t start = 0;
  std::atomic<uint64_t> store_commits = 0;
  std::atomic<uint64_t> blocks = 0;

  // The store raises the first to have closed sessions' keys leave the journal's files. The second follows.
  std::atomic<uint64_t> purges_wanted = 0;
  std::atomic<uint64_t> purges_done = 0;
};

}  // namespace agentgpu::journal

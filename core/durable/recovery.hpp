// Recovery: rebuilds the registry and the engine's state from a journal. It runs no rules.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/durable/session_recovery.hpp"
#include "journal/pairing.hpp"
#include "journal/reader.hpp"

namespace agentgpu::core {

struct RecoveryOptions {
  // A salvage drops all clients, and any bad record. Otherwise a bad record is journal::Damage.
  bool is_salvage = false;
  // The sessions' clock advances by the wall time since the last block, and then follows the host's clock.
  std::function<int64_t()> wall_ns;
  std::function<int64_t()> host_ns;
};

struct Recovered {
  int64_t now_ns = 0;
  int64_t last_wall_ns = 0;
  uint64_t last_run = 0;
  uint32_t sessions = 0;
  std::vector<device::Erasure> evicted = {};  // Final sessions for which the table has no room.
  struct Live {
    uint32_t sessions;
    uint32_t leases;
  };
  std::vector<Live> live = {};           // By shard.
  std::vector<uint32_t> dismissed = {};  // The handles of clients that had another number of shards.
  std::vector<program::NameRecord> freed_names = {};  // Each has lost its text or its queue.
  journal::StorePosition mark = {};
  uint64_t blocks = 0;
  uint64_t dropped_records = 0;
  uint32_t stopped_sessions = 0;
  bool is_newest_file_whole = false;
  uint64_t registry_bytes = 0;
  ImageSizes image_sizes = {};
};

// The registry and the engine must be empty, and the engine must be in the host's memory.
Recovered recover(journal::Reader& reader, Registry& registry, device::Engine& engine,
                  const RecoveryOptions& options);

}  // namespace agentgpu::core

// Maps keys, limits and cursors to shards. Clients, the scheduler and recovery must agree on this, but the
// journal's format doesn't depend on it.
#pragma once

#include <cstdint>

#include "shm/records.hpp"

namespace agentgpu::shm {

// Mixed again, since a client may name its sessions by plain numbers in place of hashes.
constexpr uint32_t shard_of(Key key, uint32_t shards) {
  const uint64_t mixed = (key.low ^ key.high) * 0x9E37'79B9'7F4A'7C15;
  return static_cast<uint32_t>((mixed >> 32) * shards >> 32);
}

// Each shard's part of a limit. Rounded up, so that no key is left without room from the start.
constexpr uint32_t share_of(uint32_t limit, uint32_t shards) {
  return limit / shards + (limit % shards != 0 ? 1 : 0);
}

// A listing goes through the shards in turn, and its cursor says which it is in.
constexpr uint64_t first_cursor_of(uint32_t shard) { return uint64_t{shard} << 40; }
constexpr uint64_t shard_of_cursor(uint64_t cursor) { return cursor / first_cursor_of(1); }

}  // namespace agentgpu::shm

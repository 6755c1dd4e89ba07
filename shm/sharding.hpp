// Maps keys, limits and cursors to shards. Clients, the scheduler and recovery must agree on this, but the
// journal's format doesn't depend on it.
#pragma once

#include <cstdint>
#include <string_view>

#include "shm/records.hpp"

namespace agentgpu::shm {

// Mixed again, since a client may name its sessions by plain numbers in place of hashes.
inline constexpr uint64_t kKeyMixer = 0x9E37'79B9'7F4A'7C15;
constexpr uint64_t mixed(Key key) { return (key.low ^ key.high) * kKeyMixer; }

constexpr uint32_t shard_of(Key key, uint32_t shards) {
  return static_cast<uint32_t>((mixed(key) >> 32) * shards >> 32);
}

// Amounts and the claims on them must be on one shard, however many there are. So the hash of a key with this
// prefix gives up 24 bits, which puts it on the first.
inline constexpr std::string_view kSharedPrefix = "agentgpu/shared/";
inline constexpr uint32_t kSharedBits = 24;

constexpr bool is_shared(Key key) { return mixed(key) >> (64 - kSharedBits) == 0; }

constexpr Key as_shared(Key key) {
  constexpr uint64_t kUnmixer = 0xF1DE'83E1'9937'733D;
  static_assert(kKeyMixer * kUnmixer == 1);
  return {key.low, key.low ^ (key.high >> kSharedBits) * kUnmixer};
}

// Each shard's part of a limit. Rounded up, so that no key is left without room from the start.
constexpr uint32_t share_of(uint32_t limit, uint32_t shards) {
  return limit / shards + (limit % shards != 0 ? 1 : 0);
}

// A listing goes through the shards in turn, and its cursor says which it is in.
constexpr uint64_t first_cursor_of(uint32_t shard) { return uint64_t{shard} << 40; }
constexpr uint64_t shard_of_cursor(uint64_t cursor) { return cursor / first_cursor_of(1); }

}  // namespace agentgpu::shm

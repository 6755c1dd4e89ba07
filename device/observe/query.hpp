// A client's query of its namespace: a listing of the sessions, or a watch on their steps.
#pragma once

#include <array>
#include <cstdint>

#include "shm/records.hpp"

namespace agentgpu::device {

struct Query {
  shm::Key key;  // 0 for any, as are the names.
  int64_t age_min_ms;
  int64_t age_max_ms;
  uint64_t cursor;     // A listing's: `pool << 32 | slot`.
  uint32_t is_paused;  // A watch has missed a step, and is shown none until its ring is half empty.
  uint32_t gaps;       // How often that has ended.
  uint32_t found;      // By a listing,
  uint32_t limit;      // which ends at this many.
  uint32_t handle;     // Of its client, or 0 once it is over.
  uint32_t tag;
  shm::Name program;
  shm::Name state;
  bool is_ownerless;
  bool is_orphan;
  bool only_counts;
  bool only_news;
  uint8_t prefix_bytes;
  std::array<char, limits::kKeyBytes> prefix;
};

struct QueryTable {
  std::array<Query, limits::kClients> by_port;
  std::array<uint32_t, limits::kClients> transients;  // By port: the handle of its last transient client.
  std::array<uint32_t, limits::kClients> orphanings;  // By port: the shard's, when it last asked for news.
  // The ports that have one of each kind. `State` has their counts.
  std::array<uint16_t, limits::kClients> listers;
  std::array<uint16_t, limits::kWatches> watchers;
};

// The most sessions that a listing shows in one round.
inline constexpr uint32_t kMatchesMax = 128;

}  // namespace agentgpu::device

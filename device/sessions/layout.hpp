// The memory of the session table: its index, pools of records, key texts, settings, timer tree and list
// heads.
#pragma once

#include <array>
#include <cstdint>

#include "device/sessions/session.hpp"

namespace agentgpu::device {

// One cache line of the session index. An entry is 16 bits of the key's hash and a ref; both 0 if free.
struct alignas(64) Bucket {
  static constexpr uint32_t kEntries = kTagsMax;
  static constexpr uint32_t kSessions = 5;  // On average in a full table; then 1 in 230 overflows.

  std::array<uint16_t, kEntries> tags;
  uint32_t overflows;  // Entries that passed this bucket. With it, erasing needs no tombstones.
  std::array<uint32_t, kEntries> inverted_refs;
};
static_assert(sizeof(Bucket) == 64);

struct Pool {
  char* records;
  SessionExtras* extras;  // By slot, in a pool of sessions.
  uint32_t* free_slots;
};

// The further pieces of long keys are allocated as if from one more pool.
inline constexpr uint32_t kKeyPool = kPools;
static_assert(uint64_t{limits::kSessions} * KeyPiece::kMorePerKey < KeyPiece::kLast);

// The settings of one or more sessions: this header, and then the values. A block is whole cache lines, and
// each size has a pool.
struct alignas(16) SettingsBlock {
  static constexpr uint32_t kLineBytes = 64;

  uint32_t users;
  uint32_t count;
  uint32_t recent;  // Its place in `Shard::recent_settings`, if it still has that.

  AGENTGPU_LANE int64_t* values() { return reinterpret_cast<int64_t*>(this + 1); }
};
constexpr uint32_t settings_lines(uint32_t count) {
  return static_cast<uint32_t>(sizeof(SettingsBlock) + size_t{8} * count - 1) / SettingsBlock::kLineBytes + 1;
}
constexpr uint32_t settings_pool(uint32_t lines) { return kKeyPool + lines; }
inline constexpr uint32_t kAllPools = settings_pool(settings_lines(limits::kVars)) + 1;
inline constexpr uint32_t kRecentSettingsBits = 14;

AGENTGPU_LANE SettingsBlock& settings_block(const Pool* pools, SettingsRef ref) {
  const uint32_t lines = ref >> kSettingsSlotBits;
  const size_t slot = ref % (1U << kSettingsSlotBits);
  AGENTGPU_ASSERT(settings_pool(lines) < kAllPools);
  return *reinterpret_cast<SettingsBlock*>(pools[settings_pool(lines)].records +
                                           slot * (lines * SettingsBlock::kLineBytes));
}

// If its program has none, it points to something else.
AGENTGPU_LANE int64_t* settings_of(const Pool* pools, const Session& session) {
  return settings_block(pools, session.settings).values();
}

inline constexpr uint32_t kTimerFanOutBits = 5;
inline constexpr uint32_t kTimerFanOut = 1 << kTimerFanOutBits;
inline constexpr uint32_t kTimerLevelsMax = 7;  // Enough for every 32-bit ref.
inline constexpr uint32_t kTimerFrontierMax = kStepsMax / 16;

// What a namespace has of the things that it has a quota on.
struct Usage {
  uint32_t sessions;
  uint32_t leases;
};

// The heads of circular lists. Of sessions: one of undelivered notices for each port, then these.
inline constexpr uint32_t kFinalsList = limits::kClients;       // Oldest first.
inline constexpr uint32_t kOrphansList = limits::kClients + 1;  // Notices whose owner has gone.
inline constexpr uint32_t kWaitingLists = kOrphansList + 1;     // By queue.
// Of leases.
inline constexpr uint32_t kReturnedLists = kWaitingLists + limits::kQueues + 1;  // By queue.
inline constexpr uint32_t kHeldLists = kReturnedLists + limits::kQueues + 1;     // By port.
// Of claims.
inline constexpr uint32_t kClaimLists = kHeldLists + limits::kClients;  // By their owner's port.
inline constexpr uint32_t kOrphanClaimsList = kClaimLists + limits::kClients;
inline constexpr uint32_t kLists = kOrphanClaimsList + 1;
inline constexpr Ref kFirstListRef = 0xFFFF'0000;

}  // namespace agentgpu::device

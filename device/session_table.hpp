// Finds, creates and erases sessions. Lanes may do any one of the three side by side.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

AGENTGPU_LANE Session& session_at(const Shard& shard, Ref ref) {
  const uint32_t pool = ref >> shard.slot_bits;
  const size_t slot = ref - (pool << shard.slot_bits);
  return *reinterpret_cast<Session*>(shard.pools[pool].records + slot * record_bytes(pool));
}

template <typename Team>
class SessionTable {
 public:
  AGENTGPU_LANE explicit SessionTable(const Shard& shard) : shard_(shard) {}

  [[nodiscard]] AGENTGPU_LANE uint64_t hash(shm::Key key) const {
    return arithmetic::mix(arithmetic::mix(key.low ^ shard_.hash_seed) ^ key.high);
  }

  AGENTGPU_LANE void prefetch_bucket(uint64_t hash) const { Team::prefetch(&shard_.buckets[home(hash)]); }

  // Nearly always the session, if it exists. It has no branch to mispredict and touches no record.
  [[nodiscard]] AGENTGPU_LANE Ref guess(uint64_t hash) const {
    Ref ref = kNoRef;
    for (const uint64_t entry : shard_.buckets[home(hash)].entries) {
      ref = entry >> 32 == tag(hash) ? static_cast<Ref>(entry) : ref;
    }
    return ref;
  }

  AGENTGPU_LANE void prefetch_record(Ref ref) const {
    const auto* record = reinterpret_cast<const char*>(&session_at(shard_, ref));
    const uint32_t bytes = record_bytes(ref >> shard_.slot_bits);
    for (uint32_t at = 0; at < bytes; at += 64) Team::prefetch(record + at);
    Team::prefetch(record + bytes - 1);
  }

  [[nodiscard]] AGENTGPU_LANE Ref find(shm::Key key, uint64_t hash) const {
    uint32_t at = home(hash);
    for (uint32_t tried = 0; tried < shard_.bucket_count; ++tried, at = after(at)) {
      const Bucket& bucket = shard_.buckets[at];
      for (const uint64_t entry : bucket.entries) {
        const auto ref = static_cast<Ref>(entry);
        if (entry >> 32 == tag(hash) && session_at(shard_, ref).key == key) return ref;
      }
      if (bucket.overflows == 0) break;
    }
    return kNoRef;
  }

  // The caller has made sure that the key is new and the table has room.
  [[nodiscard]] AGENTGPU_LANE Ref create(uint64_t hash, uint32_t pool) const {
    const Ref ref = pool << shard_.slot_bits | allocate(pool);
    for (uint32_t at = home(hash);; at = after(at)) {
      Bucket& bucket = shard_.buckets[at];
      for (uint64_t& entry : bucket.entries) {
        if (Team::claim(entry, tag(hash) << 32 | ref)) return ref;
      }
      Team::add(bucket.overflows, 1U);
    }
  }

  // The record keeps its links until the next `create`, so it can still be taken off its list.
  AGENTGPU_LANE void erase(uint64_t hash, Ref ref) const {
    Session& session = session_at(shard_, ref);
    session.clear(~uint32_t{Session::kLinked});
    const uint32_t pool = ref >> shard_.slot_bits;
    const int32_t top = Team::add(shard_.state->free_count[pool], 1);
    shard_.pools[pool].free_slots[top] = ref - (pool << shard_.slot_bits);
    Team::add(shard_.state->sessions, ~0U);
    for (uint32_t at = home(hash);; at = after(at)) {
      Bucket& bucket = shard_.buckets[at];
      for (uint64_t& entry : bucket.entries) {
        if (Team::get(entry) == (tag(hash) << 32 | ref)) return Team::set(entry, uint64_t{0});
      }
      Team::add(bucket.overflows, ~0U);
    }
  }

 private:
  static constexpr uint64_t tag(uint64_t hash) { return hash >> 32 | 1; }
  [[nodiscard]] AGENTGPU_LANE uint32_t home(uint64_t hash) const {
    return static_cast<uint32_t>((hash & 0xFFFF'FFFF) * shard_.bucket_count >> 32);
  }
  [[nodiscard]] AGENTGPU_LANE uint32_t after(uint32_t at) const {
    return at + 1 == shard_.bucket_count ? 0 : at + 1;
  }

  // Freed slots first, so that a pool touches no more memory than it ever needed at once.
  [[nodiscard]] AGENTGPU_LANE uint32_t allocate(uint32_t pool) const {
    State& state = *shard_.state;
    const int32_t top = Team::add(state.free_count[pool], -1);
    if (top > 0) return shard_.pools[pool].free_slots[top - 1];
    Team::add(state.free_count[pool], 1);
    return Team::add(state.used_count[pool], 1U);
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device

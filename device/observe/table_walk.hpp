// A walk over a shard's records, a slice in each round, so that steps hardly wait however large the table is.
// Records never move, so a session that lives throughout is met once.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

template <typename Team>
class TableWalk {
 public:
  static constexpr uint64_t kEnd = uint64_t{kPools} << 32;

  // The cursor is `pool << 32 | slot`.
  AGENTGPU_LANE TableWalk(const Shard& shard, uint64_t& cursor) : shard_(shard), cursor_(cursor) {}

  [[nodiscard]] AGENTGPU_LANE bool is_at_end() const { return cursor_ >= kEnd; }

  // Returns how many records this round is to look at. The caller moves the cursor past them.
  AGENTGPU_LANE uint32_t next_slice(Team& team) const {
    team.one([&] {
      while (!is_at_end() && slots_left() == 0) cursor_ = ((cursor_ >> 32) + 1) << 32;
    });
    return team.agree([&] {
      return arithmetic::min(slots_left(), shard_.state->is_nearly_full ? kLooks / 4 : uint32_t{kLooks});
    });
  }

  // It need not be live.
  [[nodiscard]] AGENTGPU_LANE Session& at(uint32_t ahead) const {
    const auto pool = static_cast<uint32_t>(cursor_ >> 32);
    return session_at(shard_, pool << shard_.slot_bits | (static_cast<uint32_t>(cursor_) + ahead));
  }

  // The same, for a loop over the slice.
  [[nodiscard]] AGENTGPU_LANE Session& prefetching_at(uint32_t ahead, uint32_t slice) const {
    if (ahead + kLead < slice) Team::prefetch(&at(ahead + kLead).flags);
    return at(ahead);
  }

 private:
  // In one round. They take about as long as a full round's steps, so a crowded one makes a quarter of them.
  static constexpr uint32_t kLooks = 8 * Team::kSteps;
  static constexpr uint32_t kLead = 32;

  [[nodiscard]] AGENTGPU_LANE uint32_t slots_left() const {
    const uint32_t used = is_at_end() ? 0 : shard_.state->used_count[cursor_ >> 32];
    return used - arithmetic::min(used, static_cast<uint32_t>(cursor_));
  }

  const Shard& shard_;
  uint64_t& cursor_;
};

}  // namespace agentgpu::device

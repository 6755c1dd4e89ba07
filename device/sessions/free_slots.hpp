// Allocates and frees the slots of a pool.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

// The free slots of a pool. Lanes may take side by side, or give back side by side.
template <typename Team>
class FreeSlots {
 public:
  AGENTGPU_LANE FreeSlots(const Shard& shard, uint32_t pool)
      : free_slots_(shard.pools[pool].free_slots),
        free_count_(shard.state->free_count[pool]),
        used_count_(shard.state->used_count[pool]) {}

  // Freed ones first, so that a pool touches no more memory than it ever needed at once.
  [[nodiscard]] AGENTGPU_LANE uint32_t take() const {
    const int32_t top = Team::add(free_count_, -1);
    AGENTGPU_ASSERT(top <= static_cast<int32_t>(Team::get(used_count_)));
    if (top > 0) return free_slots_[top - 1];
    Team::add(free_count_, 1);
    return Team::add(used_count_, 1U);
  }

  AGENTGPU_LANE void give_back(uint32_t slot) const { free_slots_[Team::add(free_count_, 1)] = slot; }

 private:
  uint32_t* free_slots_;
  int32_t& free_count_;
  uint32_t& used_count_;
};

}  // namespace agentgpu::device

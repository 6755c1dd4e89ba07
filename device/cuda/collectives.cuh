// How a block chains and groups a round's items: one warp by comparing keys across its lanes, and all warps
// through a hash table in shared memory. team.hpp says what the two do.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "device/marks.hpp"
#include "device/team.hpp"

namespace agentgpu::device {

inline constexpr uint32_t kWarpLanes = 32;
inline constexpr uint32_t kWholeWarp = 0xFFFF'FFFF;

// Read anew each time. The compiler would otherwise work out all that follows from it before the first round,
// and hold that in registers which a step needs.
AGENTGPU_LANE uint32_t own_thread() {
  uint32_t number = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  return number;
}
AGENTGPU_LANE uint32_t own_lane() { return own_thread() % kWarpLanes; }
AGENTGPU_LANE uint32_t earlier_lanes() { return (1U << own_lane()) - 1; }
AGENTGPU_LANE uint32_t last_lane_of(uint32_t lanes) { return kWarpLanes - 1 - __clz(lanes); }

// Of this lane's value and those of the lanes before it. The whole warp calls it.
AGENTGPU_LANE uint32_t sum_so_far(uint32_t value) {
  cub::WarpScan<uint32_t>::TempStorage unused;
  cub::WarpScan<uint32_t>(unused).InclusiveSum(value, value);
  return value;
}

// For the first warp alone, and at most an item a lane.
template <typename Key, typename Stays, typename Link>
AGENTGPU_LANE void chain_in_warp(uint32_t count, Key key, Stays stays, Link link) {
  const uint32_t i = own_thread();
  const uint32_t own = i < count ? key(i) : kNoKey;
  const uint32_t earlier = __match_any_sync(kWholeWarp, own) & earlier_lanes();
  if (own != kNoKey && earlier != 0 && stays(i, __popc(earlier))) link(i, last_lane_of(earlier));
  __syncwarp();
}

// Likewise.
template <typename Key, typename Place, typename Done>
AGENTGPU_LANE void group_in_warp(uint32_t count, Key key, Place place, Done done) {
  const uint32_t i = own_thread();
  const uint32_t own = i < count ? key(i) : kNoKey;
  const uint32_t peers = __match_any_sync(kWholeWarp, own);
  const uint32_t leader = last_lane_of(peers);
  const uint32_t size = __popc(peers);
  const uint32_t end = count == 1 ? 1 : __shfl_sync(kWholeWarp, sum_so_far(i == leader ? size : 0), leader);
  if (i < count) {
    place(i, end - size + __popc(peers & earlier_lanes()));
    if (i == leader) done(own, size);
  }
  __syncwarp();
}

// For all of a block's lanes. It lives in shared memory.
template <uint32_t Lanes>
class KeyTable {
 public:
  // Before its first use, with a barrier between. Each use leaves it empty again.
  AGENTGPU_LANE void clear() {
    for (uint32_t at = own_thread(); at < kEntries; at += Lanes) entries_[at] = 0;
  }

  // Each key gets a leader: the item that enters it first. If keys repeat, their items then race for the
  // leader's word, pass after pass, and the earliest wins. So the result does not depend on timing, and it
  // takes no more passes than `stays` allows.
  template <typename Key, typename Stays, typename Link>
  AGENTGPU_LANE void chain(uint32_t count, Key key, Stays stays, Link link) {
    uint32_t places[kItemsPerLane];
    uint32_t leaders[kItemsPerLane];
    bool repeats = false;
    each_own([&](uint32_t k, uint32_t i) {
      leaders[k] = places[k] = kNone;
      const uint32_t own = i < count ? key(i) : kNoKey;
      if (own == kNoKey) return;
      leaders[k] = enter(i, own, key, places[k]);
      repeats |= leaders[k] != i;
      races_[0][i] = races_[1][i] = 0;
    });
    const bool is_chained = __syncthreads_count(repeats) != 0;
    each_own([&](uint32_t k, uint32_t i) {
      if (leaders[k] == i) entries_[places[k]] = 0;
      if (is_chained && leaders[k] != kNone) race(0, leaders[k], i);
    });
    __syncthreads();
    if (is_chained) link_in_order(leaders, stays, link);
  }

  // A counting sort over the keys that occur. An entry is a key and the number of its items.
  template <typename Key, typename Place, typename Done>
  AGENTGPU_LANE void group(uint32_t count, Key key, Place place, Done done) {
    uint32_t places[kItemsPerLane];
    uint32_t ranks[kItemsPerLane];
    if (own_thread() == 0) placed_ = 0;
    each_own([&](uint32_t k, uint32_t i) {
      places[k] = ranks[k] = kNone;
      if (i - own_lane() >= count) return;
      const uint32_t own = i < count ? key(i) : kNoKey;
      const uint32_t peers = __match_any_sync(kWholeWarp, own);
      const uint32_t leader = last_lane_of(peers);
      const bool counts = own_lane() == leader && i < count;
      const uint32_t counted = __shfl_sync(kWholeWarp, counts ? count_in(own, __popc(peers)) : 0, leader);
      if (i >= count) return;
      places[k] = counted >> kCountBits;
      ranks[k] = counted % (1U << kCountBits) + __popc(peers & earlier_lanes());
    });
    __syncthreads();
    each_own([&](uint32_t k, uint32_t) {
      if (ranks[k] != 0) return;
      const uint32_t entry = entries_[places[k]];
      const uint32_t size = entry % (1U << kCountBits);
      entries_[places[k]] = 0;
      starts_[places[k]] = static_cast<uint16_t>(atomicAdd_block(&placed_, size));
      done(entry >> kCountBits, size);
    });
    __syncthreads();
    each_own([&](uint32_t k, uint32_t i) {
      if (i < count) place(i, starts_[places[k]] + ranks[k]);
    });
    __syncthreads();
  }

 private:
  static constexpr uint32_t kItemsPerLane = kStepsMax / Lanes;
  static constexpr uint32_t kEntries = 2 * kStepsMax;
  static constexpr uint32_t kCountBits = 32 - kGroupKeyBits;
  static constexpr uint32_t kNone = UINT32_MAX;
  static_assert(kStepsMax % Lanes == 0 && kEntries <= 1U << kGroupKeyBits && kStepsMax < 1U << 16);

  template <typename Action>
  static AGENTGPU_LANE void each_own(Action action) {
#pragma unroll
    for (uint32_t k = 0; k < kItemsPerLane; ++k) action(k, k * Lanes + own_thread());
  }

  // Returns the key's leader. An entry is the key's upper bits, and below them the leader plus 1.
  template <typename Key>
  AGENTGPU_LANE uint32_t enter(uint32_t i, uint32_t own, Key key, uint32_t& at) {
    const uint32_t upper = own / kEntries * kEntries;
    const uint32_t stride = own / kEntries | 1;  // Odd, so the search comes to every entry.
    for (at = own % kEntries;; at = (at + stride) % kEntries) {
      const uint32_t entry = atomicCAS_block(&entries_[at], 0, upper | (i + 1));
      if (entry == 0) return i;
      const uint32_t other = (entry ^ upper) - 1;
      if (other < kStepsMax && key(other) == own) return other;
    }
  }

  // A bid beats those of earlier passes. Passes take turns with two words, since one is still being read.
  AGENTGPU_LANE void race(uint32_t pass, uint32_t leader, uint32_t i) {
    atomicMax_block(&races_[pass % 2][leader], pass << 16 | (0xFFFF - i));
  }

  template <typename Stays, typename Link>
  AGENTGPU_LANE void link_in_order(uint32_t (&leaders)[kItemsPerLane], Stays stays, Link link) {
    mark<Mark::kChainedInTable>();
    uint32_t previous[kItemsPerLane] = {};
    for (uint32_t pass = 0;; ++pass) {
      bool goes_on = false;
      each_own([&](uint32_t k, uint32_t i) {
        if (leaders[k] == kNone) return;
        const uint32_t winner = 0xFFFF - races_[pass % 2][leaders[k]] % (1U << 16);
        if (winner == i && pass > 0) link(i, previous[k]);
        if (winner == i || !stays(i, pass + 1)) {
          leaders[k] = kNone;
          return;
        }
        previous[k] = winner;
        race(pass + 1, leaders[k], i);
        goes_on = true;
      });
      if (__syncthreads_count(goes_on) == 0) return;
    }
  }

  // Adds items to a key. Returns its entry's place, and below that how many it had before.
  AGENTGPU_LANE uint32_t count_in(uint32_t own, uint32_t items) {
    for (uint32_t at = own % kEntries;; at = (at + 1) % kEntries) {
      const uint32_t entry = atomicCAS_block(&entries_[at], 0, own << kCountBits | items);
      if (entry == 0) return at << kCountBits;
      if (entry >> kCountBits == own)
        return at << kCountBits | atomicAdd_block(&entries_[at], items) % (1U << kCountBits);
    }
  }

  uint32_t entries_[kEntries];
  union {
    uint32_t races_[2][kStepsMax];  // By leader.
    uint16_t starts_[kEntries];     // Of each entry's group.
  };
  uint32_t placed_;
};

}  // namespace agentgpu::device

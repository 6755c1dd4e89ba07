// How a block moves slots over PCIe: adjacent lanes take adjacent 16 bytes, so that a slot is one transfer.
#pragma once

#include <cstring>

#include "device/cuda/collectives.cuh"
#include "device/marks.hpp"
#include "device/team.hpp"
#include "shm/records.hpp"

namespace agentgpu::device {

inline constexpr uint32_t kSlotParts = sizeof(shm::InputSlot) / sizeof(uint4);
static_assert(kSlotParts == 4 && sizeof(shm::DecisionHead) == sizeof(shm::InputSlot));

// Volatile, so that no cache answers with what the slot held a lap ago.
AGENTGPU_LANE ulonglong2 load_afresh(uintptr_t address) {
  ulonglong2 part;
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(part.x), "=l"(part.y)
               : "l"(address)
               : "memory");
  return part;
}

// Each lane finds the source of a slot or two, and its warp then shares out their parts. A lane asks for all
// of its parts before it stores one, or it would wait for each.
template <uint32_t Lanes, typename Target, typename Source>
AGENTGPU_LANE void copy_slots(uint32_t count, Target target, Source source) {
  constexpr uint32_t kBatches = kStepsMax / Lanes;
  constexpr uint32_t kSlotsPerLoad = kWarpLanes / kSlotParts;
  const uint32_t thread = own_thread();
  const uint32_t lane = thread % kWarpLanes;
  const uint32_t part = thread % kSlotParts;
  ulonglong2 parts[kBatches][kSlotParts] = {};
#pragma unroll
  for (uint32_t batch = 0; batch < kBatches; ++batch) {
    const uint32_t first = batch * Lanes + thread - lane;
    if (first >= count) break;
    const auto own = first + lane < count ? reinterpret_cast<uintptr_t>(source(first + lane)) : 0;
#pragma unroll
    for (uint32_t k = 0; k < kSlotParts; ++k) {
      const uint32_t holder = k * kSlotsPerLoad + lane / kSlotParts;
      const uintptr_t slot = __shfl_sync(kWholeWarp, own, holder);
      if (first + holder < count) parts[batch][k] = load_afresh(slot + part * sizeof(ulonglong2));
    }
  }
#pragma unroll
  for (uint32_t k = 0; k < kBatches * kSlotParts; ++k) {
    const uint32_t first = k / kSlotParts * Lanes + thread - lane;
    const uint32_t i = first + k % kSlotParts * kSlotsPerLoad + lane / kSlotParts;
    if (i >= count) break;
    // The target may be aligned to no more than a word.
    uint64_t* const words = reinterpret_cast<uint64_t*>(&target(i)) + 2 * part;
    words[0] = parts[k / kSlotParts][k % kSlotParts].x;
    words[1] = parts[k / kSlotParts][k % kSlotParts].y;
  }
}

// A lane and its partner, `distance` away, trade the parts that each holds for the other.
AGENTGPU_LANE void trade(uint4& low, uint4& high, uint32_t quad, uint32_t distance) {
  const bool is_high = (own_thread() & distance) != 0;
  const uint4 given = is_high ? low : high;
  const uint4 got{__shfl_xor_sync(quad, given.x, distance), __shfl_xor_sync(quad, given.y, distance),
                  __shfl_xor_sync(quad, given.z, distance), __shfl_xor_sync(quad, given.w, distance)};
  low = is_high ? got : low;
  high = is_high ? high : got;
}

// Four neighbours that get here together swap parts, until the n-th has the n-th part of all their slots.
AGENTGPU_LANE void write_slot(shm::DecisionSlot& to, const shm::DecisionHead& head, bool may_join) {
  uint4 parts[kSlotParts];
  std::memcpy(parts, &head, sizeof parts);
  const uint32_t lane = own_lane();
  const uint32_t quad = 0xFU << (lane / kSlotParts * kSlotParts);
  if (!may_join || (__activemask() & quad) != quad) {
#pragma unroll
    for (uint32_t i = 0; i < kSlotParts; ++i) reinterpret_cast<uint4*>(&to)[i] = parts[i];
    return;
  }
  mark<Mark::kJoinedWrite>();
  trade(parts[0], parts[1], quad, 1);
  trade(parts[2], parts[3], quad, 1);
  trade(parts[0], parts[2], quad, 2);
  trade(parts[1], parts[3], quad, 2);
#pragma unroll
  for (uint32_t i = 0; i < kSlotParts; ++i) {
    const uintptr_t slot = __shfl_sync(quad, reinterpret_cast<uintptr_t>(&to), i, kSlotParts);
    reinterpret_cast<uint4*>(slot)[lane % kSlotParts] = parts[i];
  }
}

}  // namespace agentgpu::device

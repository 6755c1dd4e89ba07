// How a block moves slots over PCIe: adjacent lanes take adjacent 16 bytes, so that a slot is one transfer.
#pragma once

#include <cstring>

#include "device/marks.hpp"
#include "device/team.hpp"
#include "shm/records.hpp"

namespace agentgpu::device {

inline constexpr uint32_t kSlotParts = sizeof(shm::InputSlot) / sizeof(uint4);
static_assert(kSlotParts == 4 && sizeof(shm::DecisionHead) == sizeof(shm::InputSlot));

// Volatile, so that no cache answers with what the slot held a lap ago.
AGENTGPU_LANE uint4 load_afresh(const uint4* from) {
  uint4 part;
  asm volatile("ld.volatile.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(part.x), "=r"(part.y), "=r"(part.z), "=r"(part.w)
               : "l"(from)
               : "memory");
  return part;
}

// Each of the `lanes` asks for all of its parts before it stores one, or it would wait for each.
template <typename Source>
AGENTGPU_LANE void copy_slots(uint32_t count, shm::InputSlot* to, Source source, uint32_t lane,
                              uint32_t lanes) {
  constexpr uint32_t kAtOnce = 9;  // With 15 warps, that is a whole round.
  const uint32_t part = lane % kSlotParts;
  const uint32_t stride = lanes / kSlotParts;
#pragma unroll 1
  for (uint32_t first = lane / kSlotParts; first < count; first += kAtOnce * stride) {
    const shm::InputSlot* from[kAtOnce];
    uint4 parts[kAtOnce] = {};
#pragma unroll
    for (uint32_t k = 0; k < kAtOnce; ++k)
      from[k] = first + k * stride < count ? source(first + k * stride) : nullptr;
#pragma unroll
    for (uint32_t k = 0; k < kAtOnce; ++k) {
      if (from[k] != nullptr) parts[k] = load_afresh(reinterpret_cast<const uint4*>(from[k]) + part);
    }
#pragma unroll
    for (uint32_t k = 0; k < kAtOnce; ++k) {
      if (from[k] != nullptr) reinterpret_cast<uint4*>(&to[first + k * stride])[part] = parts[k];
    }
  }
}

// A lane and its partner, `distance` away, trade the parts that each holds for the other.
AGENTGPU_LANE void trade(uint4& low, uint4& high, uint32_t quad, uint32_t distance) {
  const bool is_high = (threadIdx.x & distance) != 0;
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
  const uint32_t quad = 0xFU << (threadIdx.x % 32 / kSlotParts * kSlotParts);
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
    reinterpret_cast<uint4*>(slot)[threadIdx.x % kSlotParts] = parts[i];
  }
}

}  // namespace agentgpu::device

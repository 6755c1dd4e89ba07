// Sets of a warp's lanes.
#pragma once

#include <bit>
#include <cstdint>

namespace agentgpu::emulator {

inline constexpr uint32_t kWarpLanes = 32;

using Lanes = uint32_t;
inline constexpr Lanes kAllLanes = ~Lanes{0};

constexpr Lanes only(uint32_t lane) { return Lanes{1} << lane; }
constexpr bool has(Lanes lanes, uint32_t lane) { return (lanes & only(lane)) != 0; }
constexpr uint32_t first_of(Lanes lanes) { return std::countr_zero(lanes); }
constexpr bool is_one(Lanes lanes) { return (lanes & (lanes - 1)) == 0; }

template <typename Action>
void each_lane(Lanes lanes, Action action) {
  if (lanes == kAllLanes) {
    for (uint32_t lane = 0; lane < kWarpLanes; ++lane) action(lane);  // This one can be vectorised.
  } else {
    for (; lanes != 0; lanes &= lanes - 1) action(first_of(lanes));
  }
}

}  // namespace agentgpu::emulator

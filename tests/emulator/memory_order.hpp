// The terms of PTX's memory model, and the part of its causality order that barriers and launches make.
#pragma once

#include <cstdint>

#include "tests/emulator/lanes.hpp"

namespace agentgpu::emulator {

enum class Order : uint8_t { kWeak, kRelaxed, kAcquire, kRelease, kAcquireRelease, kSequential };

// The threads towards which an access is atomic. A weak one has only its own.
enum class Scope : uint8_t { kThread, kBlock, kDevice, kSystem };

constexpr bool acquires(Order order) { return order == Order::kAcquire || order >= Order::kAcquireRelease; }
constexpr bool releases(Order order) { return order >= Order::kRelease; }

// One count for the whole device, which every launch and barrier advances. It starts at 1.
using Time = uint64_t;

// Some lanes of a warp, between two of its barriers.
struct Actor {
  static constexpr uint8_t kSeveralWarps = 0xFF;

  Time since = 0;
  Lanes lanes = 0;
  uint16_t block = 0;
  uint8_t warp = 0;

  friend bool operator==(const Actor&, const Actor&) = default;
};

// An actor that is running now.
struct Observer : Actor {
  Time block_since = 0;
  Time launched = 0;

  // Whether all that the other did comes before what each of these lanes does next.
  [[nodiscard]] constexpr bool follows(const Actor& other) const {
    if (other.since < launched) return true;
    if (other.block != block) return false;
    if (other.since < block_since) return true;
    return other.warp == warp && (other.since < since || (other.lanes == lanes && is_one(lanes)));
  }
};

}  // namespace agentgpu::emulator

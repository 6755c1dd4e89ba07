// The working arrays that only a team of one thread has use for.
#pragma once

#include <array>
#include <cstdint>

#include "device/round/port.hpp"
#include "device/sessions/location_hint.hpp"

namespace agentgpu::device {

// What is known of a slot before it has a step. Only `DirectStepper` needs more than the hash.
struct Guess {
  uint64_t hash;
  Hint hint;
  Port* sender;
  uint16_t window;
};

struct DirectSteps {
  static constexpr uint32_t kLists = 16;

  std::array<std::array<uint16_t, kStepsMax + 32>, kLists>
      lists;  // By event name. Padded to use other cache sets.
  std::array<uint16_t, kStepsMax> order;
  std::array<uint16_t, kStepsMax> others;  // Inputs that were not taken, but have a session.
  std::array<Route, kStepsMax> routes;     // Those that may have had a step.
  // These two are all 0 between rounds.
  std::array<uint64_t, 512> seen;  // A bit for each session that has an input, by its hash.
  std::array<uint16_t, limits::kRoutes> steps_by_route;
};

// What `IdlePorts` needs of an idle port.
struct IdlePort {
  const uint32_t* tail;  // Of its input ring. Null if it is not idle.
  uint32_t head;
};

}  // namespace agentgpu::device

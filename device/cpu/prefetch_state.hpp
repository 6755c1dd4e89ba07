// What a team of one thread remembers from one round to the next, so that it waits less for memory.
#pragma once

#include <array>
#include <cstdint>

#include "device/round/port.hpp"
#include "device/sessions/location_hint.hpp"

namespace agentgpu::device {

// What `SessionPrefetcher` has seen of the next round.
struct Lookahead {
  std::array<SlotRange, limits::kClients> by_port;
  std::array<uint64_t, kStepsMax> hashes;
  std::array<Hint, kStepsMax> hints;
  uint32_t count;
  uint32_t taken;  // Hints that this round has had from the last.
};

// What `IdlePorts` needs of an idle port.
struct IdlePort {
  const uint32_t* tail;  // Of its input ring. Null if it is not idle.
  uint32_t head;
};

}  // namespace agentgpu::device

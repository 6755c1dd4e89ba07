// The next round's inputs, as far as `InputPrefetcher` has copied them from the host.
#pragma once

#include <array>
#include <cstdint>

#include "device/round/port.hpp"

namespace agentgpu::device {

struct EarlyCopies {
  struct Dated {
    uint64_t round;
    SlotRange range;
  };
  std::array<shm::InputSlot, kStepsMax> slots;
  std::array<const shm::InputSlot*, kStepsMax> sources;
  std::array<Dated, limits::kClients> by_port;
};

}  // namespace agentgpu::device

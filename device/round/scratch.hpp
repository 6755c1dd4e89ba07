// The team's working arrays. Most mean something only within a round, and a few until the next.
#pragma once

#include <array>
#include <cstdint>

#include "device/cpu/prefetch_state.hpp"
#include "device/cuda/early_copies.hpp"
#include "device/observe/change_log.hpp"
#include "device/observe/query.hpp"
#include "device/round/step.hpp"
#include "device/sessions/layout.hpp"

namespace agentgpu::device {

struct Scratch {
  std::array<shm::InputSlot, kStepsMax> slots;
  std::array<Step, kFirstReleasedStep + kStepsMax> steps;
  alignas(64) std::array<int64_t, size_t{bytecode::kTrailEnd} * kStepsMax> frames;
  std::array<Window, kFirstWaitingWindow + limits::kClients> windows;
  std::array<std::array<uint16_t, kStepsMax>, 2> waves;
  std::array<uint16_t, kStepsMax> opens;
  std::array<uint16_t, kStepsMax> cohorts;
  std::array<Ref, kStepsMax> list_updates;
  std::array<uint16_t, kStepsMax> serial_steps;
  std::array<uint16_t, limits::kClients> takers;
  std::array<uint16_t, limits::kClients> pending_ports;
  std::array<uint32_t, limits::kClients> overflows;  // By port: 1 if its ring's last slot is in use.
  std::array<uint16_t, kMatchesMax> matches;
  std::array<Change, ChangeLogPage::kImagesMax> changes;
  std::array<std::array<uint32_t, kTimerFrontierMax>, kTimerLevelsMax> frontier;
  std::array<IdlePort, limits::kClients> idle_ports;  // By turn.
  std::array<uint16_t, limits::kClients> active_ports;
  Lookahead ahead;
  EarlyCopies copies;
};

// Takes the next place in an array that lanes fill side by side.
template <typename Team, typename T, size_t Size>
AGENTGPU_LANE T& next_in(std::array<T, Size>& items, uint32_t& count) {
  const uint32_t i = Team::add(count, 1U);
  AGENTGPU_ASSERT(i < Size);
  return items[i];
}

}  // namespace agentgpu::device

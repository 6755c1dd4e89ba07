// The team's working arrays. Most mean something only within a round, and a few until the next.
#pragma once

#include <array>
#include <cstdint>

#include "device/cpu/cpu_scratch.hpp"
#include "device/cuda/shared_memory.hpp"
#include "device/observe/change_log.hpp"
#include "device/observe/query.hpp"
#include "device/round/step.hpp"
#include "device/sessions/layout.hpp"
#include "shm/amount_table.hpp"

namespace agentgpu::device {

struct Scratch {
  // A GPU has as many of these in shared memory as fit, in this order.
  using Waves = SharedArray<uint16_t, size_t{2} * kStepsMax, 0>;
  using Cohorts = SharedArray<uint16_t, kStepsMax, Waves::kEnd>;
  using Opens = SharedArray<uint16_t, kStepsMax, Cohorts::kEnd>;
  using Windows = SharedArray<Window, kTimerWindow + 1, Opens::kEnd>;
  using Steps = SharedArray<Step, kStepsMax, Windows::kEnd>;
  using Slots = SharedArray<shm::InputSlot, kStepsMax, Steps::kEnd>;

  alignas(64) Slots slots;
  Steps steps;
  std::array<Step, kStepsMax> displaced;  // By a waiting event, which runs first.
  alignas(64) std::array<int64_t, size_t{bytecode::kTrailEnd} * kStepsMax> frames;
  Windows windows;
  Waves waves;  // Its halves take turns. The first wave is in the first.
  Opens opens;
  Cohorts cohorts;
  std::array<Ref, kStepsMax> list_updates;
  std::array<uint16_t, kStepsMax> serial_steps;
  std::array<uint16_t, limits::kClients> takers;
  std::array<uint16_t, limits::kClients> pending_ports;
  std::array<uint32_t, limits::kClients> overflows;  // By port: 1 if its ring's last slot is in use.
  std::array<uint16_t, kMatchesMax> matches;
  std::array<ImageRequest, ChangeLogPage::kImagesMax> images;
  std::array<std::array<int64_t, limits::kVars>, kStepsMax> earlier_vars;  // By step.
  std::array<std::array<uint32_t, kTimerFrontierMax>, kTimerLevelsMax> frontier;
  std::array<IdlePort, limits::kClients> idle_ports;  // By turn.
  std::array<uint16_t, limits::kClients> active_ports;
  std::array<Guess, kStepsMax> guesses;
  std::array<uint64_t, shm::AmountTable::Row::kKeyWords> amount_key;
  DirectSteps direct;

  // How much of the shared arrays a kernel for this architecture has.
  static constexpr uint32_t shared_bytes(uint32_t architecture) {
    const uint32_t room = shared_array_room(architecture);
    return Slots::kEnd <= room ? Slots::kEnd : Steps::kEnd <= room ? Steps::kEnd : Windows::kEnd;
  }
};
static_assert(Scratch::Windows::kEnd <= shared_array_room(75) &&
              Scratch::Slots::kEnd <= shared_array_room(90));

// Takes the next place in an array that lanes fill side by side.
template <typename Team, typename T, size_t Size>
AGENTGPU_LANE T& next_in(std::array<T, Size>& items, uint32_t& count) {
  const uint32_t i = Team::add(count, 1U);
  AGENTGPU_ASSERT(i < Size);
  return items[i];
}

}  // namespace agentgpu::device

// A mark records that a path was taken. Where two paths give the same result, no test would otherwise notice
// if one were never used. Like assertions, marks exist only in the tests' builds.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "device/team.hpp"
#include "shm/assert.hpp"

namespace agentgpu::device {

enum class Mark : uint8_t {
  // The kernel's optimisations: see `Tuning`.
  kShortRound,
  kFetchedRecord,
  kSharedPrograms,
  kJoinedWrite,
  // The other kinds of round.
  kWideRound,
  kChainedInTable,
  kTimers,
  kRelease,
  kListing,
  kWatch,
  kHandOut,
  kLogPage,
  kSweep,
  // The ways of a step.
  kPlainStep,
  kCompiledRoute,
  kInterpretedRoute,
  // A kernel has no events left for the rest.
  kGeneralPath,
  kDirectStep,
  kCount
};

// A kernel's marks get here only through the emulator.
inline std::array<std::atomic<bool>, static_cast<size_t>(Mark::kCount)> marks_reached{};

template <Mark Which>
AGENTGPU_LANE void mark() {
  if constexpr (kHasAssertions) {
#ifdef __CUDA_ARCH__
    constexpr int kEvent = static_cast<int>(Which);  // A profiler's, of which there are 16.
    if constexpr (kEvent < 16) asm volatile("pmevent %0;" : : "n"(kEvent));
#else
    marks_reached[static_cast<size_t>(Which)].store(true, std::memory_order_relaxed);
#endif
  }
}

}  // namespace agentgpu::device

// Decides whether one who has nothing to do should spin or sleep, by what spinning has paid so far.
//
// A spin lasts for `window_ns` at most. It pays if work comes within that, in three cases out of four. So the
// policy keeps an account: a spin that catches work earns a third of what a spin in vain costs. While the
// account is in debt, its owner sleeps at once.
//
// A gap that was slept through tells little, since it includes the wake-up, and perhaps the other side's too.
// So each sleep forgives a little of the debt, and spinning is tried again.
#pragma once

#include <cstdint>

namespace agentgpu::shm {

// Long enough for a Python client to answer. Random arrivals make it pay from about 18,000 a second.
inline constexpr int64_t kThreadSpinWindowNs = 75'000;

// All zeros is a valid start, as in a GPU's shared memory.
class SpinPolicy {
 public:
  static constexpr int32_t kCatchesPerMiss = 3;
  static constexpr int32_t kSleepsPerMiss = 64;
  // The account holds no more than pays for this many, so a load that ends is soon forgotten.
  static constexpr int32_t kSavedMissesMax = 8;

  // Work has come from outside, which would have had to wake a sleeper.
  constexpr void note_arrival() {
    if (phase_ == Phase::kSpinning && credit_ < kSavedMissesMax * kMiss) credit_ += kMiss / kCatchesPerMiss;
    note_busy();
  }

  // Any other work. It ends a gap, but says nothing about spinning.
  constexpr void note_busy() { phase_ = Phase::kBusy; }

  constexpr void note_idle(int64_t now_ns, int64_t window_ns) {
    if (phase_ == Phase::kBusy) {
      phase_ = Phase::kSpinning;
      until_ns_ = now_ns + window_ns;
    }
    const bool is_in_debt = credit_ < 0;
    if (phase_ == Phase::kSpinning && (is_in_debt || now_ns >= until_ns_)) {
      phase_ = Phase::kSleeping;
      credit_ += is_in_debt ? kMiss / kSleepsPerMiss : -kMiss;
    }
  }

  // Once true, it stays so until there is work.
  [[nodiscard]] constexpr bool should_sleep() const { return phase_ == Phase::kSleeping; }

 private:
  enum class Phase : uint8_t { kSleeping, kBusy, kSpinning };

  static constexpr int32_t kMiss = kCatchesPerMiss * kSleepsPerMiss;  // The cost of a spin in vain.

  int64_t until_ns_;
  int32_t credit_;
  Phase phase_;
};

}  // namespace agentgpu::shm

// The scheduler's clock on a GPU.
#pragma once

#include <cstdint>

#include "device/rules/arithmetic.hpp"

namespace agentgpu::device {

// Tells the host's time from a device's own timer, which has another origin and drifts.
//
// The host keeps writing its time to a word that the device reads. A reading is always late, so the
// best estimate of the offset is the largest one seen. Old ones are dropped to follow the drift.
class FollowingClock {
 public:
  static constexpr int64_t kWindowNs = 50'000'000;  // 5 µs of drift at 100 ppm.

  constexpr int64_t now_ns(int64_t timer_ns, int64_t host_ns) {
    // A reading that has not changed says nothing: the host may be stuck.
    if (host_ns != host_ns_) {
      const int64_t offset_ns = host_ns - timer_ns;
      if (host_ns - window_start_ns_ > kWindowNs || host_ns_ == 0) {
        const bool adjacent = host_ns_ != 0 && host_ns - host_ns_ <= kWindowNs;
        earlier_offset_ns_ = adjacent ? offset_ns_ : offset_ns;
        offset_ns_ = offset_ns;
        window_start_ns_ = host_ns;
      }
      offset_ns_ = arithmetic::max(offset_ns_, offset_ns);
      host_ns_ = host_ns;
    }
    now_ns_ = arithmetic::max(now_ns_, timer_ns + arithmetic::max(offset_ns_, earlier_offset_ns_));
    return now_ns_;
  }

 private:
  // No initializers: this lives in a GPU's shared memory, and starts as zeros.
  int64_t host_ns_;
  int64_t window_start_ns_;
  int64_t offset_ns_;
  int64_t earlier_offset_ns_;
  int64_t now_ns_;
};

}  // namespace agentgpu::device

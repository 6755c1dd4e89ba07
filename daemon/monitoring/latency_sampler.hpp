// Samples the latency of a client's submits to one shard. The daemon asks for a sample, and the client stamps
// its next submit. The sample ends when all inputs up to that one have their decisions in the ring. Other
// inputs pay nothing for it.
#pragma once

#include <optional>

#include "shm/atomics.hpp"
#include "shm/segment.hpp"

namespace agentgpu::daemon {

class LatencySampler {
 public:
  explicit LatencySampler(shm::Segment& segment) : segment_(&segment) { ask(); }

  void ask() {
    if (is_waiting_) return;
    is_waiting_ = true;
    shm::store(segment_->sample_wanted, ++number_, std::memory_order_relaxed);  // It publishes nothing.
  }

  // The latency, once the sample is complete.
  std::optional<int64_t> take() {
    const shm::Segment& segment = *segment_;
    // Pairs with the release in `Channel::Rings::stamp_sample`.
    if (!is_waiting_ || shm::load(segment.sample.number, std::memory_order_acquire) != number_)
      return std::nullopt;
    const auto read = [](const auto& word) { return shm::load(word, std::memory_order_relaxed); };
    if (static_cast<int32_t>(read(segment.inputs.head) - read(segment.sample.input_tail)) < 0)
      return std::nullopt;
    is_waiting_ = false;
    return shm::monotonic_ns() - std::max<int64_t>(read(segment.sample.submitted_ns), 0);
  }

 private:
  shm::Segment* segment_;
  uint32_t number_ = 0;
  bool is_waiting_ = false;
};

}  // namespace agentgpu::daemon

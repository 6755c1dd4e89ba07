// What clients count. It is plain data, so that it can lie in memory that processes share.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>

#include "ctl/demo/script.hpp"

namespace agentgpu::ctl::demo {

// Keeps the six leading bits of each value, so a percentile is at most 1/32 too high.
class Histogram {
 public:
  void add(uint64_t value) {
    const auto shift = static_cast<uint32_t>(std::bit_width(value / (2 * kSteps)));
    ++counts_[shift * kSteps + (value >> shift)];
  }

  void merge(const Histogram& other) {
    for (size_t i = 0; i < counts_.size(); ++i) counts_[i] += other.counts_[i];
  }

  [[nodiscard]] uint64_t count() const { return std::reduce(counts_.begin(), counts_.end()); }

  // The least bound that at least `share` of the values keep.
  [[nodiscard]] uint64_t percentile(double share) const {
    const auto wanted = static_cast<uint64_t>(std::ceil(share * static_cast<double>(count())));
    size_t bucket = 0;
    for (uint64_t seen = counts_[0]; seen < wanted;) seen += counts_[++bucket];
    const size_t shift = std::max<size_t>(bucket / kSteps, 1) - 1;
    return ((bucket - shift * kSteps + 1) << shift) - 1;
  }

 private:
  static constexpr size_t kSteps = 32;  // From one power of two to the next.

  std::array<uint64_t, 64 * kSteps> counts_{};
};

struct Tally {
  void merge(const Tally& other) {
    began_ns = std::min(began_ns, other.began_ns);
    ended_ns = std::max(ended_ns, other.ended_ns);
    timers += other.timers;
    for (size_t i = 0; i < endings.size(); ++i) endings[i] += other.endings[i];
    latency_ns.merge(other.latency_ns);
  }

  int64_t began_ns = std::numeric_limits<int64_t>::max();
  int64_t ended_ns = 0;
  uint64_t timers = 0;
  std::array<uint64_t, kEndings.size()> endings{};
  Histogram latency_ns;  // From submitting an input to reading its decision.
};

}  // namespace agentgpu::ctl::demo

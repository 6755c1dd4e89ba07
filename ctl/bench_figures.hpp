// What a benchmark measures, and how. `agentgpuctl bench` and every driver in perf/ share this.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "shm/atomics.hpp"
#include "shm/limits.hpp"

namespace agentgpu::bench {

// For the rate: enough in flight that neither side waits for the other, and well within a ring.
inline constexpr uint32_t kBatch = 256;
inline constexpr uint32_t kInFlightMax = 2048;

// How a client loads its server.
struct Pace {
  uint32_t in_flight_max;
  uint32_t spins_max;  // Empty polls before it waits, and so gives up its core.
};
inline constexpr Pace kMemoryPace{.in_flight_max = kInFlightMax, .spins_max = 1 << 12};
// A sync takes longer than a wake-up, and the kernel needs a core to carry it out.
inline constexpr Pace kDiskPace{.in_flight_max = limits::kInputSlots, .spins_max = 0};

inline constexpr uint64_t kSeed = 1;

struct Rate {
  uint64_t events = 0;
  int64_t elapsed_ns = 0;

  [[nodiscard]] uint64_t events_per_second() const {
    return static_cast<uint64_t>(static_cast<double>(events) * 1e9 / static_cast<double>(elapsed_ns));
  }
};

struct RoundTrip {
  uint64_t events = 0;
  int64_t p50_ns = 0;
  int64_t p99_ns = 0;
};

inline int64_t to_ns(double seconds) { return static_cast<int64_t>(seconds * 1e9); }

// The numbers below `count`, in a seeded random order.
inline std::vector<uint32_t> shuffled(uint32_t count) {
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::mt19937_64 random(kSeed);
  std::ranges::shuffle(order, random);
  return order;
}

// Calls `prepare` and then times `exchange`, at least once. A sample includes one read of the clock.
template <typename Prepare, typename Exchange>
RoundTrip time_round_trips(double seconds, Prepare prepare, Exchange exchange) {
  constexpr size_t kSamplesMax = 1 << 22;  // Ample for a 99th percentile.
  std::vector<int64_t> samples_ns;
  samples_ns.reserve(kSamplesMax);

  const int64_t end_ns = shm::monotonic_ns() + to_ns(seconds);
  for (int64_t now_ns = 0; now_ns < end_ns && samples_ns.size() < kSamplesMax;) {
    prepare();
    const int64_t sent_ns = shm::monotonic_ns();
    exchange();
    now_ns = shm::monotonic_ns();
    samples_ns.push_back(now_ns - sent_ns);
  }

  const auto percentile = [&](int64_t percent) {
    const auto nth = samples_ns.begin() + std::ssize(samples_ns) * percent / 100;
    std::ranges::nth_element(samples_ns, nth);
    return *nth;
  };
  return {.events = samples_ns.size(), .p50_ns = percentile(50), .p99_ns = percentile(99)};
}

}  // namespace agentgpu::bench

// What a benchmark measures, and how. `agentgpuctl bench` and every driver in perf/ share this.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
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
  uint64_t lives = 0;  // Sessions that ended, with their results checked.
  int64_t elapsed_ns = 0;
  int64_t waited_ns = 0;  // By the client. If that is next to nothing, the client was the limit.

  [[nodiscard]] uint64_t events_per_second() const {
    return static_cast<uint64_t>(static_cast<double>(events) * 1e9 / static_cast<double>(elapsed_ns));
  }
};

struct RoundTrip {
  uint64_t events = 0;
  int64_t p50_ns = 0;
  int64_t p99_ns = 0;
  int64_t p999_ns = 0;
};

// Reorders the samples, of which there must be one at least.
inline RoundTrip summarise(std::span<int64_t> samples_ns) {
  const auto quantile = [&](int64_t per_mille) {
    const auto nth = samples_ns.begin() + std::ssize(samples_ns) * per_mille / 1000;
    std::ranges::nth_element(samples_ns, nth);
    return *nth;
  };
  return {.events = samples_ns.size(),
          .p50_ns = quantile(500),
          .p99_ns = quantile(990),
          .p999_ns = quantile(999)};
}

// Knuth's linear congruential generator. Only its high bits are good.
inline uint64_t next_random(uint64_t& state) {
  return state = state * 6364136223846793005U + 1442695040888963407U;
}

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
  constexpr size_t kSamplesMax = 1 << 22;  // Ample for a 99.9th percentile.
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
  return summarise(samples_ns);
}

// The times, from 0, of a Poisson process. There is one at least.
inline std::vector<int64_t> poisson_arrivals(double per_second, double seconds, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::exponential_distribution gap_seconds(per_second);
  std::vector<int64_t> times_ns;
  double time = 0;
  do {
    times_ns.push_back(to_ns(time));
    time += gap_seconds(random);
  } while (time < seconds);
  return times_ns;
}

// An open loop: each event is timed from when it was due, so a stall counts against all that it holds up.
// `send(count)` takes up to that many of the next events, and returns how many. `receive(answered)` does not
// wait, and adds the numbers, counted from 0, of the events whose decisions it has checked.
template <typename Send, typename Receive>
RoundTrip time_arrivals(std::vector<int64_t> times_ns, Send send, Receive receive) {
  std::vector<size_t> answered;
  answered.reserve(limits::kDecisionSlots);
  size_t due = 0;
  size_t sent = 0;
  const int64_t start_ns = shm::monotonic_ns();
  for (size_t done = 0; done < times_ns.size();) {
    const int64_t now_ns = shm::monotonic_ns() - start_ns;
    for (const size_t event : answered) times_ns[event] = now_ns - times_ns[event];
    done += answered.size();
    answered.clear();
    while (due < times_ns.size() && times_ns[due] <= now_ns) ++due;
    sent += send(static_cast<uint32_t>(std::min<size_t>({due - sent, kBatch, kInFlightMax - (sent - done)})));
    if (sent > done) receive(answered);
  }
  return summarise(times_ns);
}

}  // namespace agentgpu::bench

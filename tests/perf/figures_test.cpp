// The benchmarks' arithmetic. A slow machine can only lengthen the times that are checked here.
#include <doctest/doctest.h>

#include <thread>

#include "ctl/bench/figures.hpp"

namespace agentgpu::bench {
namespace {

TEST_CASE("percentiles are those of the samples") {
  std::vector<int64_t> samples_ns;
  for (const uint32_t number : shuffled(2000)) samples_ns.push_back(number);
  const RoundTrip trip = summarise(samples_ns);
  CHECK(trip.events == 2000);
  CHECK(trip.p50_ns == 1000);
  CHECK(trip.p99_ns == 1980);
  CHECK(trip.p999_ns == 1998);
}

TEST_CASE("arrivals have the offered rate, and follow from their seed") {
  const std::vector<int64_t> times_ns = poisson_arrivals(50'000, 2, 7);
  CHECK(static_cast<double>(times_ns.size()) == doctest::Approx(100'000).epsilon(0.02));
  CHECK(std::ranges::is_sorted(times_ns));
  CHECK(times_ns.back() < to_ns(2));
  CHECK(times_ns == poisson_arrivals(50'000, 2, 7));
  CHECK(times_ns != poisson_arrivals(50'000, 2, 8));
}

TEST_CASE("in an open loop, one stall counts against every event that was due meanwhile") {
  const std::vector<int64_t> times_ns = poisson_arrivals(1e6, 0.01, kSeed);
  size_t sent = 0;
  size_t received = 0;
  size_t in_flight_max = 0;
  const auto send = [&](uint32_t count) {
    in_flight_max = std::max(in_flight_max, (sent += count) - received);
    return count;
  };
  const auto receive_one = [&](std::vector<size_t>& answered) {
    if (received == 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    answered.push_back(received++);
  };
  const RoundTrip latency = time_arrivals(times_ns, send, receive_one);
  CHECK(latency.events == times_ns.size());
  CHECK(received == times_ns.size());
  CHECK(in_flight_max == kInFlightMax);
  CHECK(latency.p50_ns >= to_ns(0.04));
}

}  // namespace
}  // namespace agentgpu::bench

// What do a poll and a system fence cost? How does the GPU's timer step and drift?
#include <cmath>
#include <limits>
#include <thread>

#include "perf/gpu_probes/gpu.hpp"
#include "perf/gpu_probes/probes.hpp"

namespace agentgpu::probes {
namespace {

using namespace std::chrono_literals;

void time_instructions(Findings& findings, const Stream& stream) {
  const Shared<Costs> costs;
  stream.launch(launch_costs, costs.on_device());
  check(stream.finish(), "the kernel failed");
  require(costs->timer_step_ns > 0, "the GPU's timer stands still");
  findings.add("timer_step_ns", costs->timer_step_ns);
  findings.add("poll_ns", costs->polls_ns / Costs::kRepeats);
  findings.add("release_store_ns", costs->release_stores_ns / Costs::kRepeats);
  findings.add("store_and_full_fence_ns", costs->fenced_stores_ns / Costs::kRepeats);
}

void time_round_trips(Findings& findings, const Stream& stream) {
  const Shared<Mailbox> mailbox;
  Echo kernel(stream, mailbox);
  kernel.round_trip();
  std::vector<int64_t> trips_ns(sized(20'000, 20));
  for (int64_t& trip_ns : trips_ns) trip_ns = time_ns([&] { kernel.round_trip(); });
  kernel.stop();
  findings.add_percentiles("flag_round_trip_ns", std::move(trips_ns));
}

struct ClockPair {
  int64_t host_ns = 0;
  int64_t gpu_ns = 0;
  int64_t trip_ns = std::numeric_limits<int64_t>::max();  // `host_ns` is off by half of it at most.
};

// The quickest of many round trips pins the two clocks together best.
ClockPair read_both_clocks(const Stream& stream) {
  const Shared<Mailbox> mailbox;
  Echo kernel(stream, mailbox, true);
  ClockPair best;
  for (int i = 0; i < sized(2000, 20); ++i) {
    const int64_t start_ns = shm::monotonic_ns();
    kernel.round_trip();
    const int64_t trip_ns = shm::monotonic_ns() - start_ns;
    if (trip_ns < best.trip_ns) best = {start_ns + trip_ns / 2, mailbox->gpu_ns, trip_ns};
  }
  kernel.stop();
  return best;
}

void measure_drift(Findings& findings, const Stream& stream) {
  const ClockPair first = read_both_clocks(stream);
  std::this_thread::sleep_for(sized(3000ms, 100ms));
  const ClockPair last = read_both_clocks(stream);
  const int64_t elapsed_ns = last.host_ns - first.host_ns;
  const auto ppm = [&](int64_t ns) {
    return std::round(1e7 * static_cast<double>(ns) / static_cast<double>(elapsed_ns)) / 10;
  };
  findings.add("timer_drift_ppm", ppm(last.gpu_ns - first.gpu_ns - elapsed_ns));
  findings.add("timer_drift_uncertainty_ppm", ppm((first.trip_ns + last.trip_ns) / 2));
}

}  // namespace

void probe_costs(Findings& findings) {
  const Stream stream;
  time_instructions(findings, stream);
  time_round_trips(findings, stream);
  measure_drift(findings, stream);
}

}  // namespace agentgpu::probes

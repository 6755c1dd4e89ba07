// What do parking and relaunching cost: for an empty kernel, and for a client of the real daemon?
#include <thread>

#include "perf/gpu_probes/daemon.hpp"
#include "perf/gpu_probes/gpu.hpp"
#include "perf/gpu_probes/probes.hpp"

namespace agentgpu::probes {
namespace {

using namespace std::chrono_literals;

constexpr auto kIdleTime = 5ms;

uint32_t trips() { return sized(200, 10); }

void time_empty_kernel(Findings& findings) {
  const Stream stream;
  const Shared<Mailbox> mailbox;
  std::vector<int64_t> launches_ns;
  std::vector<int64_t> stops_ns;
  for (uint32_t i = 0; i < trips(); ++i) {
    std::this_thread::sleep_for(kIdleTime);
    const int64_t start_ns = shm::monotonic_ns();
    Echo kernel(stream, mailbox);
    kernel.round_trip();
    launches_ns.push_back(shm::monotonic_ns() - start_ns);
    stops_ns.push_back(time_ns([&] { kernel.stop(); }));
  }
  findings.add_percentiles("launch_to_answer_ns", std::move(launches_ns));
  findings.add_percentiles("stop_to_idle_ns", std::move(stops_ns));
}

// Returns how often the kernel was launched for the trips.
uint64_t time_daemon(Findings& findings, const std::string& name, Parking parking) {
  const ctl::harness::TemporaryFolder folder;
  Daemon daemon(folder, parking);
  const auto be_quiet = [&] {
    std::this_thread::sleep_for(kIdleTime);
    if (parking == Parking::kWhenQuiet) daemon.await_parked();
  };
  be_quiet();
  const uint64_t launches_before = daemon.launches();
  std::vector<int64_t> trips_ns(trips());
  for (int64_t& trip_ns : trips_ns) {
    trip_ns = time_ns([&] { daemon.round_trip(); });
    be_quiet();
  }
  const uint64_t launches = daemon.launches() - launches_before;
  findings.add_percentiles(name + "_round_trip_ns", std::move(trips_ns));
  findings.add(name + "_launches", launches);
  daemon.stop();
  return launches;
}

}  // namespace

void probe_parking(Findings& findings) {
  findings.add("trips", trips());
  time_empty_kernel(findings);
  require(time_daemon(findings, "parked", Parking::kWhenQuiet) >= trips(),
          "the daemon answered while it claimed to be parked");
  require(time_daemon(findings, "resident", Parking::kNever) < trips() / 10,
          "the daemon keeps relaunching its kernel in spite of --no-park");
}

}  // namespace agentgpu::probes

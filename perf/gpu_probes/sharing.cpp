// What does the daemon do to another process on its GPU? This process plays the other one.
#include <cmath>
#include <future>
#include <thread>

#include "perf/gpu_probes/daemon.hpp"
#include "perf/gpu_probes/gpu.hpp"
#include "perf/gpu_probes/probes.hpp"

namespace agentgpu::probes {
namespace {

using namespace std::chrono_literals;

// Keeps every multiprocessor busy, as an inference server would.
class Neighbour {
 public:
  Neighbour() {
    // Also brings the GPU's clocks up.
    static_cast<void>(kernels_per_second());
  }

  [[nodiscard]] double kernels_per_second() const {
    // Several at a time, since a process with nothing queued loses the rest of its time slice.
    constexpr int kQueued = 16;
    int kernels = 0;
    int64_t elapsed_ns = 0;
    for (; elapsed_ns < sized(1'000'000'000, 50'000'000); kernels += kQueued) {
      elapsed_ns += time_ns([&] {
        for (int i = 0; i < kQueued; ++i)
          stream_.launch(launch_burn, sink_.on_device(), sized(1U << 18, 1U), multiprocessors_);
        check(stream_.finish(), "the neighbour's kernel failed");
      });
    }
    return 1e9 * kernels / static_cast<double>(elapsed_ns);
  }

 private:
  Stream stream_;
  Shared<uint32_t> sink_;
  uint32_t multiprocessors_ = attribute(cudaDevAttrMultiProcessorCount);
};

double rounded(double value) { return std::round(1000 * value) / 1000; }

int64_t free_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cannot read the GPU's free memory");
  return static_cast<int64_t>(free);
}

// Inputs so far apart that a daemon which may park does so between them.
void share_with_sparse_load(Findings& findings, const std::string& mode, Daemon& daemon,
                            const Neighbour& neighbour, double alone) {
  auto throughput = std::async(std::launch::async, [&] { return neighbour.kernels_per_second(); });
  std::vector<int64_t> trips_ns;
  do {
    trips_ns.push_back(time_ns([&] { daemon.round_trip(); }));
  } while (throughput.wait_for(10ms) != std::future_status::ready);
  findings.add("share_beside_" + mode + "_with_inputs", rounded(throughput.get() / alone));
  findings.add_percentiles(mode + "_round_trip_ns", std::move(trips_ns));
}

}  // namespace

void probe_sigkill(Findings& findings) {
  const ctl::harness::TemporaryFolder folder;
  const Neighbour neighbour;
  const double alone = neighbour.kernels_per_second();
  const int64_t free_before = free_bytes();

  Daemon victim(folder, Parking::kNever);
  const int64_t taken_bytes = free_before - free_bytes();
  findings.add("daemon_gpu_bytes", taken_bytes);
  require(is_small || taken_bytes > 0,
          "the daemon's memory does not show; is something else using this GPU?");
  require(!victim.is_parked(), "the daemon parked in spite of --no-park");

  const int64_t killed_ns = shm::monotonic_ns();
  victim.kill();
  findings.add("kill_to_exit_ns", shm::monotonic_ns() - killed_ns);
  // The driver may keep a little for itself.
  while (free_before - free_bytes() > taken_bytes / 4) {
    require(shm::monotonic_ns() - killed_ns < 2 * kPatienceNs, "the killed daemon's GPU memory stays taken");
    std::this_thread::sleep_for(1ms);
  }
  findings.add("kill_to_memory_free_ns", shm::monotonic_ns() - killed_ns);

  // A kernel that lived on would take about half.
  const double share = neighbour.kernels_per_second() / alone;
  findings.add("neighbour_share_afterwards", rounded(share));
  require(is_small || share > 0.75, "the GPU is still busy after the daemon was killed");

  const int64_t restarted_ns = shm::monotonic_ns();
  Daemon successor(folder, Parking::kWhenQuiet);
  findings.add("restart_to_answer_ns", shm::monotonic_ns() - restarted_ns);
  successor.stop();
}

void probe_neighbour(Findings& findings) {
  const ctl::harness::TemporaryFolder folder;
  const Neighbour neighbour;
  const double alone = neighbour.kernels_per_second();
  findings.add("alone_kernels_per_second", rounded(alone));

  for (const Parking parking : {Parking::kWhenQuiet, Parking::kNever}) {
    const bool parks = parking == Parking::kWhenQuiet;
    Daemon daemon(folder, parking);
    if (parks) daemon.await_parked();
    const std::string mode = parks ? "parked" : "resident";
    findings.add("share_beside_" + mode, rounded(neighbour.kernels_per_second() / alone));
    require(daemon.is_parked() == parks, "the daemon parked or woke during the measurement");
    share_with_sparse_load(findings, mode, daemon, neighbour, alone);
    daemon.stop();
  }
}

}  // namespace agentgpu::probes

#include "ctl/plan/step_cost.hpp"

#include <algorithm>
#include <ctime>

#include "core/local_service.hpp"
#include "ctl/bench/workload.hpp"
#include "device/cpu/cpu_backend.hpp"
#include "program/compile.hpp"

namespace agentgpu::ctl::plan {
namespace {

constexpr uint32_t kLiveSessionsMin = 2 * bench::kInFlightMax;  // So that rounds are full.
constexpr uint32_t kLiveSessionsMax = 1'000'000;                // By then the table is out of cache.
constexpr double kMeasureSeconds = 0.05;

int64_t thread_cpu_ns() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// The server of a `bench::Workload`. It counts the scheduler's time, and not the client's.
class TimedService {
 public:
  explicit TimedService(uint32_t sessions)
      : service_(device::make_cpu_backend(), {.sessions_max = sessions}), channel_(service_.connect()) {
    program::Program program = program::compile(program::preset("tool_loop").value(), "tool_loop");
    program.name = bench::kProgram;
    service_.load(program);
  }

  Name name(std::string_view text) { return channel_.find_name(text); }
  [[nodiscard]] std::string_view text(Name name) const { return channel_.name_text(name); }
  size_t submit(std::span<const Input> inputs) { return channel_.submit(inputs); }
  std::span<Decision> poll(std::span<Decision> buffer) { return buffer.first(channel_.poll(buffer)); }

  std::span<Decision> wait(std::span<Decision> buffer, std::chrono::seconds /*timeout*/) {
    const int64_t start_ns = thread_cpu_ns();
    service_.run();
    cpu_ns_ += thread_cpu_ns() - start_ns;
    return poll(buffer);
  }

  [[nodiscard]] int64_t cpu_ns() const { return cpu_ns_; }

 private:
  core::LocalService service_;
  client::Channel& channel_;
  int64_t cpu_ns_ = 0;
};

}  // namespace

StepCost measure_step_cost(uint32_t sessions) {
  sessions = std::clamp(sessions, kLiveSessionsMin, kLiveSessionsMax);
  TimedService service(sessions);
  // After one empty poll it waits, which runs the scheduler.
  bench::Workload workload(service, sessions, {.in_flight_max = bench::kInFlightMax, .spins_max = 1});
  workload.open();
  const int64_t before_ns = service.cpu_ns();
  const uint64_t events = workload.measure_rate(kMeasureSeconds).events;
  return {static_cast<double>(service.cpu_ns() - before_ns) / static_cast<double>(events), sessions};
}

}  // namespace agentgpu::ctl::plan

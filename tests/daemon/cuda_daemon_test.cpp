// The daemon on the emulated GPU: in this process, and as a program.
#include <doctest/doctest.h>
#include <fmt/core.h>
#include <sys/eventfd.h>

#include <future>

#include "daemon/daemon.hpp"
#include "daemon/monitoring/status_writer.hpp"
#include "tests/daemon/support/agents.hpp"
#include "tests/daemon/test_gpu.hpp"
#include "tests/support/programs.hpp"
#include "tests/support/shards.hpp"

namespace agentgpu::test {
namespace {

using daemon::RequestedEngine;

daemon::Options options_for(const DaemonDir& dir, int64_t park_after_ns) {
  daemon::Options options;
  options.socket = dir.socket();
  options.engine = RequestedEngine::kCuda;
  options.settings = {.sessions_max = 1000, .park_after_ns = park_after_ns, .shards = usual_shards()};
  return options;
}

class GpuDaemon {
 public:
  explicit GpuDaemon(int64_t park_after_ns)
      : options_(options_for(dir, park_after_ns)), ended_(std::async(std::launch::async, [this] {
          run_daemon(
              options_, [this] { return gpu; }, stop_.get());
        })) {
    REQUIRE(eventually([&] { return dir.answers(); }));
  }
  GpuDaemon(const GpuDaemon&) = delete;
  GpuDaemon& operator=(const GpuDaemon&) = delete;
  ~GpuDaemon() { ::eventfd_write(stop_.get(), 1); }

  void wait_until_parked() const {
    REQUIRE(eventually([&] { return shown(dir.status()->parked) == 1; }));
  }
  void join() { ended_.get(); }
  void stop() {
    ::eventfd_write(stop_.get(), 1);
    join();
  }

  DaemonDir dir;
  std::shared_ptr<TestGpu> gpu = std::make_shared<TestGpu>();

 private:
  shm::Descriptor stop_{::eventfd(0, EFD_CLOEXEC)};
  daemon::Options options_;
  std::future<void> ended_;
};

TEST_CASE("one launch serves a busy spell; attach, load and detach park it, and all memory goes back") {
  GpuDaemon daemon(device::kNever);
  Counter counter(daemon.dir, "a");
  REQUIRE(eventually([&] { return daemon.dir.clients() == 1; }));
  counter.step();
  const uint64_t launches = TestGpu::launches();
  for (int i = 0; i < 100; ++i) counter.step();
  CHECK(TestGpu::launches() == launches);

  for (int i = 0; i < 5; ++i) {
    for (int k = 0; k < 50; ++k) counter.client.submit(counter.add_one());
    load("p.toml", fmt::format("name = 'p'\nstart = 's'\nvars = {{ v = {} }}\n[states.s]", i),
         daemon.dir.socket());
    Counter(daemon.dir, std::to_string(i)).step();
    for (int k = 0; k < 50; ++k) REQUIRE(counter.next().values[0] == ++counter.total);
  }
  daemon.stop();
  CHECK(TestGpu::held() == 0);
}

TEST_CASE("a parked kernel is launched again by a doorbell or a timer, and not otherwise") {
  GpuDaemon daemon(100'000);
  Counter counter(daemon.dir, "a");
  for (int i = 0; i < 5; ++i) {
    daemon.wait_until_parked();
    counter.step();
  }
  Counter timed(daemon.dir, "b", 200);
  CHECK(timed.next().status == AGENTGPU_TIMER);
  daemon.wait_until_parked();
  const uint64_t launches = TestGpu::launches();
  std::this_thread::sleep_for(std::chrono::nanoseconds(2 * shm::kHeartbeatPeriodNs));
  CHECK(TestGpu::launches() <= launches + 1);  // The timer may have been due a tick after the first look.
}

TEST_CASE("beside a resident kernel the host's thread dozes, but not while a client sleeps") {
  GpuDaemon daemon(device::kNever);
  RawClient raw(daemon.dir);
  raw.attach();
  shm::Segment& segment = raw.segments[0];
  const auto dozes = [&] { return shown(segment.dozing) != 0; };
  CHECK(eventually(dozes));

  shm::store(segment.sleeps, 1U, std::memory_order_relaxed);
  CHECK(eventually([&] {
    for (int looks = 0; looks < 100 && !dozes(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      if (++looks == 100) return true;
    }
    return false;
  }));
  Counter(daemon.dir, "a").step();
}

TEST_CASE("a load or attach that the GPU has no memory for is refused, and leaves no trace") {
  GpuDaemon daemon(100'000);
  Counter counter(daemon.dir, "a");
  TestGpu::set_defect(Defect::kOutOfMemory);
  CHECK_THROWS_WITH(load("t.toml", kTicker, daemon.dir.socket()),
                    doctest::Contains("on the GPU: out of memory"));
  TestGpu::set_defect(Defect::kCannotPin);
  CHECK_THROWS_WITH(Client{daemon.dir.socket()}, "cannot pin shared memory: out of memory");
  counter.step();
  TestGpu::set_defect(Defect::kNone);
  const agentgpu_loaded loaded = load("t.toml", kTicker, daemon.dir.socket());
  CHECK(loaded.version == 1);
  CHECK(loaded.is_new == 1);
}

TEST_CASE("without a state folder a fault ends the daemon with its cause, and clients are told") {
  GpuDaemon daemon(100'000);
  Counter counter(daemon.dir, "a");
  daemon.wait_until_parked();
  TestGpu::set_defect(Defect::kKernelFaults);
  CHECK_THROWS_WITH(counter.step(), "the daemon has stopped");
  CHECK_THROWS_WITH(daemon.join(), doctest::Contains("illegal memory access"));
}

TEST_CASE("one stuck shard stops the heartbeat that the watchdog goes by") {
  const DaemonDir dir;
  daemon::StatusWriter status_writer(shm::status_path(dir.socket()), {"cpu", "", 1, "", "", ""});
  const shm::PerShard<shm::Counters> shards(3);
  const int64_t stuck_ns = status_writer.page().heartbeat_ns + 1;
  for (shm::Counters& shard : shards) shard.totals[shm::kLastRoundNs] = stuck_ns + 1000;
  shards[1].totals[shm::kLastRoundNs] = stuck_ns;
  status_writer.show_counters(shards);
  CHECK(status_writer.page().heartbeat_ns == stuck_ns);
}

// See failing_gpu_daemon.cpp.
constexpr int kFault = SIGUSR1;
constexpr int kHang = SIGUSR2;

// The patience is for an emulated round on a busy machine.
Launch on_failing_gpu(const char* engine) {
  return {.flags = {engine, "--max-sessions=1000",
                    kIsSanitized ? "--gpu-patience-ms=5000" : "--gpu-patience-ms=2000"},
          .slack_kb = 64,
          .program = FAILING_GPU_DAEMON};
}

void await_recovery(const DaemonDir& dir, const Daemon& daemon, std::string_view engine) {
  const bool has_recovered = eventually([&] {
    return has_ended(daemon.pid()) || dir.shows([&](const shm::StatusPage& page) {
      return page.engine.data() == engine && page.recovered_from[0] != '\0';
    });
  });
  REQUIRE_MESSAGE((has_recovered && !has_ended(daemon.pid())), daemon.log());
}

TEST_CASE("under load, a fault brings the daemon back on the GPU, a stopped heartbeat then on the CPU" *
          doctest::test_suite("gpu_failures")) {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir, on_failing_gpu("--engine=auto"));
  CHECK(std::string(dir.status()->engine.data()) == "cuda");
  CHECK(std::string(dir.status()->recovered_from.data()).empty());
  BusyClients busy(dir);
  busy.await_progress();

  ::kill(daemon.pid(), kFault);
  await_recovery(dir, daemon, "cuda");
  CHECK(mentions(dir.status()->recovered_from.data(), "illegal memory access"));
  CHECK(mentions(daemon.log(), "coming back from the journal"));
  busy.await_progress();

  ::kill(daemon.pid(), kHang);
  await_recovery(dir, daemon, "cpu");
  CHECK_FALSE(mentions(dir.status()->recovered_from.data(), "illegal memory access"));
  CHECK(mentions(dir.status()->engine_reason.data(), "GPU"));
  busy.await_progress();
  busy.finish();
  busy.audit();
}

TEST_CASE(
    "with --engine cuda a second failure ends the daemon, and a folder goes from either engine to the other" *
    doctest::test_suite("gpu_failures")) {
  const DaemonDir dir(Mode::kDurable);
  Daemon daemon(dir);
  BusyClients busy(dir);
  busy.await_progress();
  daemon.launch = on_failing_gpu("--engine=cuda");
  daemon.restart();
  busy.await_progress();

  ::kill(daemon.pid(), kHang);
  await_recovery(dir, daemon, "cuda");
  busy.await_progress();
  CHECK(daemon.end(kFault) == 1);
  CHECK(mentions(daemon.log(), "illegal memory access"));

  daemon.launch = {};
  daemon.start();
  busy.await_progress();
  busy.finish();
  busy.audit();
}

TEST_CASE("without a state folder a stopped heartbeat ends the daemon with its cause" *
          doctest::test_suite("gpu_failures")) {
  const DaemonDir dir;
  Daemon daemon(dir, on_failing_gpu("--engine=auto"));
  Counter counter(dir, "a");
  ::kill(daemon.pid(), kHang);
  const Input input = counter.add_one();
  Decision decision;
  CHECK(eventually([&] {
    return agentgpu_submit(counter.client.get(), &input, 1) == AGENTGPU_ERROR_CLOSED ||
           agentgpu_wait(counter.client.get(), &decision, 1, 60'000) == AGENTGPU_ERROR_CLOSED;
  }));
  CHECK(daemon.end(0) == 1);
  CHECK(mentions(daemon.log(), "the kernel"));
  CHECK_FALSE(mentions(daemon.log(), "coming back"));
}

}  // namespace
}  // namespace agentgpu::test

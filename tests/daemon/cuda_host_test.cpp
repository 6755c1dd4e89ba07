// The daemon with the CUDA engine's host side, in this process, on a `FakeGpu`.
#include <doctest/doctest.h>
#include <fmt/core.h>
#include <sys/eventfd.h>

#include <future>

#include "daemon/daemon.hpp"
#include "device/cuda_backend.hpp"
#include "shm/atomics.hpp"
#include "tests/daemon/fixture.hpp"
#include "tests/support/fake_gpu.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::test {
namespace {

using daemon::EngineWish;
using Defect = FakeGpu::Defect;

class GpuDaemon {
 public:
  explicit GpuDaemon(int64_t park_after_ns)
      : options_{place.socket(),
                 EngineWish::kCuda,
                 {},
                 {.sessions_max = 1000, .park_after_ns = park_after_ns}},
        ended_(std::async(std::launch::async, [this] {
          run_daemon(
              options_, [this] { return gpu; }, stop_.get());
        })) {
    REQUIRE(eventually([&] { return place.answers(); }));
  }
  GpuDaemon(const GpuDaemon&) = delete;
  GpuDaemon& operator=(const GpuDaemon&) = delete;
  ~GpuDaemon() { ::eventfd_write(stop_.get(), 1); }

  void wait_until_parked() const {
    REQUIRE(eventually([&] { return shm::load(place.status()->parked, std::memory_order_relaxed) == 1; }));
  }
  void join() { ended_.get(); }
  void stop() {
    ::eventfd_write(stop_.get(), 1);
    join();
  }

  Place place;
  std::shared_ptr<FakeGpu> gpu = std::make_shared<FakeGpu>();

 private:
  shm::Descriptor stop_{::eventfd(0, EFD_CLOEXEC)};
  daemon::Options options_;
  std::future<void> ended_;
};

TEST_CASE("one launch serves a busy spell; attach, load and detach park it, and all memory goes back") {
  GpuDaemon daemon(device::kNever);
  Counter counter(daemon.place, "a");
  REQUIRE(eventually([&] { return daemon.place.clients() == 1; }));
  counter.step();
  const uint32_t launches = daemon.gpu->launches();
  for (int i = 0; i < 100; ++i) counter.step();
  CHECK(daemon.gpu->launches() == launches);

  for (int i = 0; i < 5; ++i) {
    for (int k = 0; k < 50; ++k) counter.client.submit(counter.add_one());
    load("p.toml", fmt::format("name = 'p'\nstart = 's'\nvars = {{ v = {} }}\n[states.s]", i),
         daemon.place.socket());
    Counter(daemon.place, std::to_string(i)).step();
    for (int k = 0; k < 50; ++k) REQUIRE(counter.next().values[0] == ++counter.total);
  }
  daemon.stop();
  CHECK(daemon.gpu->held() == 0);
}

TEST_CASE("a parked kernel is launched again by a doorbell or a timer, and not otherwise") {
  GpuDaemon daemon(100'000);
  Counter counter(daemon.place, "a");
  for (int i = 0; i < 5; ++i) {
    daemon.wait_until_parked();
    counter.step();
  }
  Counter timed(daemon.place, "b", 200);
  CHECK(timed.next().status == AGENTGPU_TIMER);
  daemon.wait_until_parked();
  const uint32_t launches = daemon.gpu->launches();
  std::this_thread::sleep_for(std::chrono::nanoseconds(2 * shm::kHeartbeatPeriodNs));
  CHECK(daemon.gpu->launches() <= launches + 1);  // The timer may have been due a tick after the first look.
}

TEST_CASE("a load or attach that the GPU has no memory for is refused, and leaves no trace") {
  GpuDaemon daemon(100'000);
  Counter counter(daemon.place, "a");
  daemon.gpu->set_defect(Defect::kOutOfMemory);
  CHECK_THROWS_WITH(load("t.toml", kTicker, daemon.place.socket()), "out of memory");
  daemon.gpu->set_defect(Defect::kCannotPin);
  CHECK_THROWS_WITH(Client{daemon.place.socket()}, "cannot pin shared memory");
  counter.step();
  daemon.gpu->set_defect(Defect::kNone);
  const agentgpu_loaded loaded = load("t.toml", kTicker, daemon.place.socket());
  CHECK(loaded.version == 1);
  CHECK(loaded.is_new == 1);
}

TEST_CASE("a fault ends the daemon with its cause, and clients are told") {
  GpuDaemon daemon(100'000);
  Counter counter(daemon.place, "a");
  daemon.wait_until_parked();
  daemon.gpu->set_defect(Defect::kFaults);
  CHECK_THROWS_WITH(counter.step(), "the daemon has stopped");
  CHECK_THROWS_WITH(daemon.join(), doctest::Contains("illegal memory access"));
}

TEST_CASE("a kernel that doesn't end is given up, without a call that would wait for it") {
  const auto gpu = std::make_shared<FakeGpu>();
  device::Engine engine(device::make_cuda_backend(gpu, std::chrono::milliseconds(20)), {.sessions_max = 1});
  gpu->set_defect(Defect::kNeverEnds);
  CHECK_THROWS_WITH(engine.run_at(0), "the kernel does not end");
  CHECK_THROWS_WITH(engine.run_at(0), "the GPU is lost to this process");
}

std::string choice(EngineWish wish, const device::Gpu::Facts& facts, Defect defect = Defect::kNone) {
  const auto gpu = std::make_shared<FakeGpu>(facts);
  gpu->set_defect(defect);
  const auto [engine, reason] =
      choose_engine(wish, {.sessions_max = 10}, [&] { return std::shared_ptr<device::Gpu>(gpu); });
  return fmt::format("{}: {}", engine->name(), reason);
}

TEST_CASE("auto takes a GPU that will do, and otherwise says why not") {
  using enum EngineWish;
  CHECK(choice(kAuto, {"G"}) == "cuda: G passed the self-test");
  CHECK(choice(kCpu, {"G"}) == "cpu: asked for with --engine cpu");
  CHECK(choice(kAuto, {"G", true, false}).starts_with("cpu: G drives a display"));
  CHECK(choice(kAuto, {"G", false, true}) == "cpu: G would be time-sliced with another process");
  CHECK(choice(kAuto, {"G"}, Defect::kWrongResults) ==
        "cpu: G failed the self-test: its decisions differ from the CPU engine's");
  CHECK(choice(kAuto, {"G"}, Defect::kFaults).starts_with("cpu: G failed the self-test: the kernel failed"));
}

TEST_CASE("cuda fails rather than fall back") {
  using enum EngineWish;
  CHECK(choice(kCuda, {"G", false, true}).starts_with("cuda"));
  CHECK_THROWS_WITH(choice(kCuda, {"G"}, Defect::kFaults), doctest::Contains("--engine cuda: G failed"));
  const auto no_gpu = []() -> std::shared_ptr<device::Gpu> { throw device::GpuError("no driver"); };
  CHECK_THROWS_WITH(choose_engine(kCuda, {}, no_gpu), "--engine cuda: no driver");
  CHECK(choose_engine(kAuto, {}, no_gpu).reason == "no driver");
}

}  // namespace
}  // namespace agentgpu::test

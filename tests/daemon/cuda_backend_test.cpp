// The CUDA backend and the kernel, with one client and no daemon around them.
#include <doctest/doctest.h>

#include <thread>

#include "agentgpu/agentgpu.hpp"
#include "client/channel.hpp"
#include "core/runtime.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "journal/memory_disk.hpp"
#include "program/compile.hpp"
#include "tests/daemon/test_gpu.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::test {
namespace {

using namespace std::chrono_literals;

class OnGpu : device::RoundObserver {
 public:
  explicit OnGpu(const device::Settings& settings, std::chrono::milliseconds patience = device::kGpuPatience,
                 journal::Disk* disk = nullptr)
      : segments(settings.shards),
        runtime_(device::make_cuda_backend(gpu, patience), {.engine = settings}, disk) {
    runtime_.load(runtime_.space(""), program::compile(kCounter, "counter"), kCounter);
    runtime_.attach(0, 1, segments);
    channel.emplace(segments, runtime_.catalog(0),
                    settings.policy.has_deadline() ? &virtual_now_ns_ : nullptr);
  }

  void open_counter(uint64_t id, int64_t ring_ms = INT64_MAX) {
    const std::array vars{Value{channel->find_name("ring_ms"), ring_ms}};
    submit(open(Session{id, 0}, channel->find_name("counter"), vars));
  }
  void submit(const Input& input) { REQUIRE(channel->submit({&input, 1}) == 1); }
  std::optional<Decision> poll() {
    Decision decision{};
    return channel->poll({&decision, 1}) > 0 ? std::optional(decision) : std::nullopt;
  }

  void run() { runtime_.run(*this); }
  void run_at_once() { runtime_.run_at(virtual_now_ns_, *this); }
  void stop() { runtime_.engine().request_stop(true); }

  std::shared_ptr<TestGpu> gpu = std::make_shared<TestGpu>();
  shm::PerShard<shm::Segment> segments;
  std::optional<client::Channel> channel;
  std::function<void()> on_watch = [] {};
  int dozes = 0;

 private:
  void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override { on_watch(); }
  bool doze() override {
    ++dozes;
    return true;
  }

  int64_t virtual_now_ns_ = 0;
  core::Runtime runtime_;
};

TEST_CASE("a kernel that doesn't end is given up, without a call that would wait for it") {
  OnGpu engine({.sessions_max = 1}, 20ms);
  TestGpu::set_defect(Defect::kKernelHangs);
  CHECK_THROWS_WITH(engine.run_at_once(), "the kernel does not end");
  CHECK_THROWS_WITH(engine.run_at_once(), "the GPU is lost to this process");
}

TEST_CASE("when the watcher fails, the kernel is stopped and its memory goes back") {
  for (const uint32_t shards : {1, 3}) {
    std::shared_ptr<TestGpu> gpu;
    {
      OnGpu engine({.sessions_max = 10, .park_after_ns = device::kNever, .shards = shards});
      gpu = engine.gpu;
      engine.on_watch = [] { throw journal::DiskError("no space left"); };
      CHECK_THROWS_WITH(engine.run(), "no space left");
      CHECK_FALSE(TestGpu::is_busy());
    }
    CHECK(TestGpu::held() == 0);
  }
}

TEST_CASE("if the kernel hangs too, the watcher's failure is the one that is reported") {
  OnGpu engine({.sessions_max = 1}, 20ms);
  TestGpu::set_defect(Defect::kKernelHangs);
  engine.on_watch = [] { throw journal::DiskError("no space left"); };
  CHECK_THROWS_WITH(engine.run(), "no space left");
}

TEST_CASE("the host may doze beside a kernel, unless that has been told to leave or has a journal") {
  for (const bool is_durable : {false, true}) {
    const auto disk = is_durable ? journal::make_memory_disk() : nullptr;
    OnGpu engine({.sessions_max = 1, .park_after_ns = device::kNever}, device::kGpuPatience, disk.get());
    TestGpu::set_options({.slice = 1000, .runs_unasked = false});
    engine.open_counter(1);
    std::optional<int> dozes_at_stop;
    int looks_since_decision = 0;
    engine.on_watch = [&] {
      // The host stays awake until the first heartbeat, which comes a little after the first decision.
      if (looks_since_decision == 0 && !engine.poll()) return;
      if (++looks_since_decision != 100) return;
      dozes_at_stop = engine.dozes;
      engine.stop();
    };
    engine.run();
    CHECK(engine.dozes == dozes_at_stop);
    CHECK((engine.dozes > 0) == !is_durable);
  }
}

// The host told the time before that delay, and the input is sent after it.
TEST_CASE("no timer starts before its input was sent, however late a launch begins") {
  constexpr int64_t kRingMs = 1000;
  OnGpu engine({.sessions_max = 1, .park_after_ns = device::kNever});
  TestGpu::set_options({.slice = 200'000, .runs_unasked = false});
  int64_t sent_ns = 0;
  int64_t rung_ns = 0;
  engine.gpu->before_launch = [&](auto) {
    std::this_thread::sleep_for(std::chrono::milliseconds(kRingMs));
    sent_ns = shm::monotonic_ns();
    engine.open_counter(1, kRingMs);
  };
  engine.on_watch = [&] {
    const std::optional<Decision> decision = engine.poll();
    if (!decision || decision->status != AGENTGPU_TIMER) return;
    rung_ns = shm::monotonic_ns();
    engine.stop();
  };
  engine.run();
  CHECK(rung_ns - sent_ns >= kRingMs * device::kNsPerMs);
}

// A call would take the emulator's lock, which orders everything for ThreadSanitizer.
TEST_CASE("the rings alone order a client and a kernel, while the host makes no call") {
  OnGpu engine({.sessions_max = 10, .park_after_ns = device::kNever});
  TestGpu::set_options({.runs_unasked = true});
  std::vector<uint64_t> opened;
  engine.on_watch = [&] {
    for (uint64_t id = opened.size() + 1; id <= 3; ++id) {
      engine.open_counter(id);
      std::optional<Decision> decision;
      while (!(decision = engine.poll())) std::this_thread::yield();
      opened.push_back(decision->session.low);
    }
    engine.stop();
  };
  engine.run();
  CHECK(opened == std::vector<uint64_t>{1, 2, 3});
}

// The kernel pauses every few instructions, and the input comes at one pause after another.
TEST_CASE("an input that comes as the kernel parks is answered, or else its client sees that it must ring") {
  OnGpu engine({.sessions_max = 1});
  TestGpu::set_options({.slice = 1000, .runs_unasked = false});
  int answered = 0;
  int rung = 0;
  for (int attempt = 0; attempt < 200; ++attempt) {
    int pauses = attempt % 20;
    bool must_ring = false;
    const auto send = [&] {
      engine.submit(resume({1, 0}));
      must_ring = engine.channel->must_ring_for_inputs();
    };
    engine.on_watch = [&] {
      if (pauses-- == 0) send();
    };
    engine.run_at_once();
    if (pauses >= 0) send();
    engine.on_watch = [] {};
    if (must_ring) engine.run_at_once();
    REQUIRE_MESSAGE(engine.poll(), "a wake-up was lost");
    ++(must_ring ? rung : answered);
  }
  CHECK(answered > 0);
  CHECK(rung > 0);
}

TEST_CASE("the host reads a log page only when it is whole") {
  const auto disk = journal::make_memory_disk();
  OnGpu engine({.sessions_max = 20}, device::kGpuPatience, disk.get());
  TestGpu::set_options({.slice = 100, .runs_unasked = false});
  for (uint64_t id = 1; id <= 20; ++id) {
    engine.open_counter(id);
    engine.run_at_once();
    REQUIRE_MESSAGE(engine.poll().value_or(Decision{}).session.low == id, "a decision was lost or changed");
  }
}

// Otherwise a client whose ring is full behind one waiting event could wait for a decision that it has had.
TEST_CASE("where events wait, a client that has an input's decision has its room back") {
  OnGpu engine({.sessions_max = 1, .policy = {shm::Policy::Kind::kCohort, 2, 2, 0}});
  TestGpu::set_options({.slice = 100, .runs_unasked = false});
  engine.open_counter(1);
  engine.run_at_once();
  REQUIRE(engine.poll());

  const shm::Segment& segment = engine.segments[0];
  int decisions = 0;
  engine.on_watch = [&] {
    if (!engine.poll()) return;
    ++decisions;
    CHECK(segment.inputs.head == segment.inputs.tail);
  };
  for (int i = 0; i < 20; ++i) {
    engine.submit(event({1, 0}, engine.channel->find_name("add")));
    engine.run_at_once();
  }
  CHECK(decisions == 20);
}

}  // namespace
}  // namespace agentgpu::test

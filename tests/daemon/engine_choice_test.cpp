// Which engine a daemon takes, and the self-test that a GPU must pass.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include "daemon/engine/engine_choice.hpp"
#include "tests/daemon/test_gpu.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/marks.hpp"

namespace agentgpu::test {
namespace {

using daemon::RequestedEngine;

std::string choice(RequestedEngine wish, const std::function<void(TestGpu&)>& prepare,
                   const daemon::EngineUse& use = {}) {
  const auto gpu = std::make_shared<TestGpu>();
  prepare(*gpu);
  const auto [backend, reason] = choose_engine(
      wish, [&] { return std::shared_ptr<device::Gpu>(gpu); }, use);
  return fmt::format("{}: {}", backend->name(), reason);
}

void is_sound(TestGpu& /*gpu*/) {}
void drives_display(TestGpu& gpu) { gpu.shown.has_display_watchdog = true; }
void is_time_sliced(TestGpu& gpu) { gpu.shown.is_time_sliced = true; }
void faults(TestGpu& /*gpu*/) { TestGpu::set_defect(Defect::kKernelFaults); }
void has_two_multiprocessors(TestGpu& gpu) { gpu.shown.multiprocessors = 2; }
void miscounts(TestGpu& gpu) {
  gpu.before_launch = [&](std::span<const device::Shard> shards) {
    if (shards.front().version_count < 2) return;  // Not the part with `tool_loop`.
    const int64_t wrong_steps = 1;
    gpu.upload(shards.front().tables.first_values + 1, &wrong_steps, sizeof wrong_steps);
  };
}

TEST_CASE("auto takes a GPU that will do, and otherwise says why not") {
  using enum RequestedEngine;
  CHECK(choice(kAuto, is_sound) == "cuda: G passed the self-test");
  CHECK(choice(kCpu, is_sound) == "cpu: asked for with --engine cpu");
  CHECK(choice(kAuto, drives_display).starts_with("cpu: G drives a display"));
  CHECK(choice(kAuto, is_time_sliced) == "cpu: G would be time-sliced with another process");
  CHECK(choice(kAuto, miscounts) ==
        "cpu: G failed the self-test: its decisions differ from the CPU engine's");
  CHECK(choice(kAuto, faults).starts_with("cpu: G failed the self-test: the kernel failed"));
}

TEST_CASE("a GPU needs a multiprocessor for each shard") {
  CHECK(choice(RequestedEngine::kAuto, has_two_multiprocessors, {{.shards = 2}}) ==
        "cuda: G passed the self-test");
  CHECK(choice(RequestedEngine::kAuto, has_two_multiprocessors, {{.shards = 3}}) ==
        "cpu: G has 2 multiprocessors, too few for 3 shards");
}

TEST_CASE("cuda fails rather than fall back") {
  using enum RequestedEngine;
  CHECK(choice(kCuda, is_time_sliced).starts_with("cuda"));
  CHECK_THROWS_WITH(choice(kCuda, faults), doctest::Contains("--engine cuda: G failed"));
  const auto no_gpu = []() -> std::shared_ptr<device::Gpu> { throw device::GpuError("no driver"); };
  CHECK_THROWS_WITH(choose_engine(kCuda, no_gpu), "--engine cuda: no driver");
  CHECK(choose_engine(kAuto, no_gpu).reason == "no driver");
}

// Leaves the kernel's marks, without those of the CPU engine that it is compared with.
void run_self_test(const daemon::EngineUse& use) {
  fetch_kernel_marks();
  REQUIRE(choice(RequestedEngine::kAuto, is_sound, use) == "cuda: G passed the self-test");
  forget_marks();
  REQUIRE(fetch_kernel_marks());
}

TEST_CASE("the self-test makes every kind of round that its daemon will") {
  using enum Mark;
  using Kind = shm::Policy::Kind;
  for (const Kind kind : {Kind::kEager, Kind::kWindow, Kind::kCohort}) {
    CAPTURE(static_cast<int>(kind));
    const bool is_plain = kind == Kind::kEager;
    daemon::EngineUse use{{.shards = kind == Kind::kCohort ? 4U : 1U}, !is_plain};
    if (!is_plain) use.settings.policy = {kind, 256, limits::kCohort, 50'000'000};
    run_self_test(use);
    check_marks({kShortRound, kWideRound, kChainedInTable, kFetchedRecord, kSharedPrograms, kJoinedWrite,
                 kTimers, kListing, kWatch, kHandOut});
    if (!is_plain) check_marks({kRelease, kLogPage, kSweep});
  }
}

TEST_CASE("the self-test leaves out the optimisations that are turned off") {
  using enum Mark;
  run_self_test({{.tuning = {}}});
  for (const Mark mark : {kShortRound, kFetchedRecord, kSharedPrograms, kJoinedWrite})
    CHECK_FALSE(is_reached(mark));
}

}  // namespace
}  // namespace agentgpu::test

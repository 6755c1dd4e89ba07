// AGENTGPU_SEED sets the first seed, and AGENTGPU_STEPS how many steps each team makes at least.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <cstdlib>

#include "tests/device/rules/oracle_harness.hpp"
#include "tests/support/backends.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/marks.hpp"

namespace agentgpu::test {
namespace {

constexpr int kSkipped = 77;
// Fewer, as when one seed is repeated, need not take every path.
constexpr uint64_t kStepsForAllPaths = 50'000;

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = ::secure_getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

void compare(TeamKind team, std::initializer_list<Mark> paths) {
  const uint64_t wanted = setting("AGENTGPU_STEPS", 1'000'000);
  forget_marks();
  uint64_t steps = 0;
  for (uint64_t seed = setting("AGENTGPU_SEED", 1); steps < wanted; ++seed) {
    REQUIRE_NOTHROW(steps += compare_with_oracle(seed, make_backend(team, seed)));
  }
  fmt::print("{} steps match the oracle\n", steps);
  const bool has_marks = team == TeamKind::kKernel ? fetch_kernel_marks() : kHasAssertions;
  if (has_marks && steps >= kStepsForAllPaths) check_marks(paths);
}

using enum Mark;

TEST_CASE("the CPU team decides as the oracle does") {
  compare(TeamKind::kCpu, {kPlainStep, kGeneralPath, kTimers, kRelease});
}

TEST_CASE("lanes in random order decide as the oracle does") {
  compare(TeamKind::kShuffled, {kPlainStep, kGeneralPath, kTimers, kRelease});
}

TEST_CASE("the kernel's branches on the host decide as the oracle does") {
  compare(TeamKind::kKernelOnHost, {kGeneralPath, kFetchedRecord, kTimers, kRelease});
}

TEST_CASE("the kernel on a GPU decides as the oracle does") {
  try {
    fmt::print("on {}\n", shared_gpu(1)->facts().name);
  } catch (const device::GpuError& error) {
    fmt::print("skipped: {}\n", error.what());
    std::exit(kSkipped);  // NOLINT(concurrency-mt-unsafe): no other thread runs.
  }
  compare(TeamKind::kKernel, {kGeneralPath, kShortRound, kFetchedRecord, kSharedPrograms, kJoinedWrite,
                              kWideRound, kChainedInTable, kTimers, kRelease});
}

}  // namespace
}  // namespace agentgpu::test

// AGENTGPU_SEED sets the first seed, and AGENTGPU_STEPS how many steps of random programs each team makes at
// least. The presets, the samples and sharing get a share of that each.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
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

uint64_t first_seed() { return setting("AGENTGPU_SEED", 1); }

using enum Mark;

// Only a kernel as it is shipped makes no marks, and it lacks the samples' routes too.
bool is_shipped_kernel(TeamKind team) { return team == TeamKind::kKernel && !fetch_kernel_marks(); }

// Also fetches a kernel's.
bool has_marks(TeamKind team) { return team == TeamKind::kKernel ? fetch_kernel_marks() : kHasAssertions; }

// One seed after another, until there are so many steps.
TrialResult play(TeamKind team, Trial trial, uint64_t steps) {
  if (team == TeamKind::kKernel) fetch_kernel_marks();  // So that those of an earlier play are forgotten too.
  forget_marks();
  TrialResult all;
  for (trial.seed = first_seed(); all.steps < steps; ++trial.seed) {
    TrialResult one;
    REQUIRE_NOTHROW(one = compare_with_oracle(trial, make_backend(team, trial.seed)));
    all.steps += one.steps;
    all.most_waiting = std::max(all.most_waiting, one.most_waiting);
    all.trails.insert(all.trails.end(), one.trails.begin(), one.trails.end());
  }
  return all;
}

// The same scenarios compiled and interpreted. Returns their steps.
uint64_t play_both_ways(TeamKind team, Trial trial, uint64_t steps) {
  std::array<TrialResult, 2> results;
  for (const bool interprets_all : {false, true}) {
    CAPTURE(interprets_all);
    trial.interprets_all = interprets_all;
    results.at(interprets_all ? 1 : 0) = play(team, trial, steps);
    if (!has_marks(team)) continue;
    CHECK(is_reached(kCompiledRoute) == !interprets_all);
    CHECK(is_reached(kInterpretedRoute) == interprets_all);
    // Not under a cohort policy, which seed 1 does not have.
    const bool is_ordinary = trial.repertoire.traffic == oracle::Traffic::kOrdinary;
    if (team == TeamKind::kCpu && first_seed() == 1 && is_ordinary)
      CHECK(is_reached(kDirectStep) == !interprets_all);
  }
  const auto& [compiled, interpreted] = results;
  REQUIRE(compiled.trails.size() == interpreted.trails.size());
  CHECK(compiled.trails.empty() == !trial.has_journal);
  for (size_t i = 0; i < compiled.trails.size(); ++i) REQUIRE(compiled.trails[i] == interpreted.trails[i]);
  return compiled.steps + interpreted.steps;
}

// For programs that have compiled routes. The parts add up to about a third of `wanted`.
uint64_t play_compiled(TeamKind team, oracle::Repertoire repertoire, uint64_t wanted) {
  const auto trial_of = [&](uint64_t steps, bool has_journal) {
    return Trial{.steps = std::clamp<uint64_t>(steps, 2000, oracle::Scenario::kUsualSteps),
                 .repertoire = repertoire,
                 .has_journal = has_journal};
  };
  const uint64_t most = std::max<uint64_t>(wanted / 10, 1);
  uint64_t steps = play_both_ways(team, trial_of(most, false), most);
  steps += play_both_ways(team, trial_of(wanted / 50, true), 1);

  // A revision is interpreted, in cohorts that it shares with the compiled version.
  repertoire.is_revised = true;
  steps += play(team, trial_of(most, false), most).steps;
  if (has_marks(team) && wanted >= kStepsForAllPaths)
    check_marks({kCompiledRoute, kInterpretedRoute, kPlainStep});
  return steps;
}

// Each input needs rounds of its own, and on a GPU a launch, so these get few of the steps.
void compare_sharing(TeamKind team, uint64_t wanted) {
  const uint64_t usual = std::max<uint64_t>(wanted / (team == TeamKind::kKernel ? 400 : 50), 1);
  const uint64_t part = setting("AGENTGPU_SHARING_STEPS", usual);
  // At least two seeds, so that one has several shards.
  const uint64_t each = wanted < kStepsForAllPaths ? kSharingSteps : std::min(part / 2, kSharingSteps);
  const oracle::Repertoire random{
      .is_revised = true, .traffic = oracle::Traffic::kSharing, .is_small = team == TeamKind::kShuffled};
  const oracle::Repertoire presets = preset_repertoire(random.traffic);
  uint64_t steps = play(team, {.steps = each, .repertoire = random, .interprets_all = true}, 2 * part).steps;
  steps += play_both_ways(team, {.steps = each, .repertoire = presets}, part);
  steps += play_both_ways(team, {.steps = each, .repertoire = presets, .has_journal = true}, 1);
  if (!is_shipped_kernel(team))
    steps +=
        play_both_ways(team, {.steps = each, .repertoire = sample_repertoire(random.traffic)}, part / 4 + 1);
  fmt::print("{} steps of amounts and claims match it\n", steps);

  for (oracle::Repertoire repertoire : {random, presets}) {
    repertoire.traffic = oracle::Traffic::kSharingInBatches;
    const TrialResult result = play(team, {.steps = 2 * kSharingSteps, .repertoire = repertoire}, part);
    fmt::print("{} in batches pass the audit, with up to {} claims waiting\n", result.steps,
               result.most_waiting);
    if (wanted >= kStepsForAllPaths) CHECK(result.most_waiting > 0);
  }
}

void compare(TeamKind team, std::initializer_list<Mark> paths) {
  const uint64_t wanted = setting("AGENTGPU_STEPS", 1'000'000);
  const uint64_t steps = play(team, {.interprets_all = true}, wanted).steps;
  fmt::print("{} steps of random programs match the oracle\n", steps);
  if (has_marks(team) && steps >= kStepsForAllPaths) check_marks(paths);

  fmt::print("{} steps of the presets match it\n", play_compiled(team, preset_repertoire(), wanted));
  if (!is_shipped_kernel(team))
    fmt::print("{} steps of the samples match it\n", play_compiled(team, sample_repertoire(), wanted));
  compare_sharing(team, wanted);
}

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
  compare(TeamKind::kKernel, {kShortRound, kFetchedRecord, kSharedPrograms, kJoinedWrite, kWideRound,
                              kChainedInTable, kTimers, kRelease});
}

}  // namespace
}  // namespace agentgpu::test

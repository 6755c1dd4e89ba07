// Runs the seeded simulations. The same seed always gives the same run.
#include <sys/prctl.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <numeric>

#include "tests/core/host.hpp"

namespace agentgpu::test {
namespace {

constexpr unsigned kSeedSecondsMax = 300;  // A seed that takes this long has hung.

// Made beforehand, so that a signal's handler can print it.
std::array<char, 100> how_to_repeat{};

void print_seed() {
  const std::string_view text(how_to_repeat.data());
  std::ignore = write(STDERR_FILENO, text.data(), text.size());
}

void print_seed_and_die(int signal) {
  print_seed();
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

uint64_t crashes_in(const Tally& tally) {
  return std::accumulate(tally.crashes.begin(), tally.crashes.end(), uint64_t{0});
}

void print(uint64_t seeds, const Tally& tally) {
  const auto [kills, power_losses, full_disks, io_errors] = tally.crashes;
  fmt::print("{} seeds and {} decisions passed, through {} crashes\n", seeds, tally.decisions,
             crashes_in(tally));
  fmt::print("  {} kills, {} power losses, {} full disks, {} I/O errors\n", kills, power_losses, full_disks,
             io_errors);
  fmt::print("  {} in recovery, {} in compaction; {} torn tails, {} files begun, {} versions freed\n",
             tally.in_recovery, tally.in_compaction, tally.torn_tails, tally.files, tally.freed_versions);
  fmt::print("  {} copies delivered again, {} late timers, {} full rings, {} rings stepped out of order\n",
             tally.redeliveries, tally.late_timers, tally.full_rings, tally.out_of_order);
  fmt::print("  {} grants, {} abandoned claims, {} changes of the number of shards, {} salvages\n",
             tally.grants, tally.abandoned_claims, tally.reshardings, tally.salvages);
}

int soak(int argc, char** argv) {
  uint64_t seeds = 0;
  uint64_t crashes = 0;
  uint64_t first_seed = 1;
  bool only_claims = false;
  CLI::App app("Crashes the scheduler and its journal on a simulated disk, and checks that nothing is lost.");
  app.add_option("--seeds", seeds, "Run at least this many seeds; 100 if neither number is given");
  app.add_option("--crashes", crashes, "Go on until there have been this many crashes");
  app.add_option("--first-seed", first_seed, "Where to begin");
  app.add_flag("--only-claims", only_claims, "Run the workload of claims with every seed, and no other");
  CLI11_PARSE(app, argc, argv);
  if (seeds == 0 && crashes == 0) seeds = 100;

  // Every restart touches a little of some large tables, and clearing huge pages would take most of the time.
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  for (const int signal : {SIGABRT, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGALRM, SIGINT, SIGTERM})
    std::signal(signal, print_seed_and_die);

  Tally tally;
  uint64_t seed = first_seed;
  for (; seed - first_seed < seeds || crashes_in(tally) < crashes; ++seed) {
    fmt::format_to(how_to_repeat.data(), "to repeat: journal_soak --first-seed {} --seeds 1{}\n{}", seed,
                   only_claims ? " --only-claims" : "", '\0');
    alarm(kSeedSecondsMax);
    if (!only_claims) (seed % 3 == 0 ? simulate_queues : simulate_oracle)(seed, tally);
    if (only_claims || seed % 12 == 7) simulate_claims(seed, tally);
  }
  print(seed - first_seed, tally);
  return 0;
}

}  // namespace
}  // namespace agentgpu::test

// The sanitizers then end with a signal, and so with the seed.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() { return "abort_on_error=1"; }
extern "C" [[gnu::visibility("default")]] const char* __ubsan_default_options() { return "abort_on_error=1"; }
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

int main(int argc, char** argv) {
  try {
    return agentgpu::test::soak(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "failed: %s\n", error.what());
    agentgpu::test::print_seed();
    return 1;
  }
}

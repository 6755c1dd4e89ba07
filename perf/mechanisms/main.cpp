// perf_mechanisms runs the mechanism study and prints one JSON object. See docs/internals/mechanisms.md.
#include <getopt.h>

#include <charconv>
#include <cstdio>

#include "perf/mechanisms/catalog.hpp"
#include "perf/mechanisms/injected_faults.hpp"
#include "perf/mechanisms/report.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::mechanisms {
namespace {

constexpr int kWrongUsage = 2;
constexpr uint32_t kPatienceSecondsMax = 3600;

[[noreturn]] void refuse(std::string_view cause) {
  fmt::print(
      stderr,
      "{}usage: perf_mechanisms [--turns N] [--patience SECONDS] [--cpu-only] [--small] [MECHANISM...]\n",
      cause);
  std::exit(kWrongUsage);
}

uint32_t number(std::string_view flag, std::string_view text, uint32_t max) {
  uint32_t value = 0;
  if (std::from_chars(text.begin(), text.end(), value).ptr != text.end() || value < 1 || value > max)
    refuse(fmt::format("{} must be a whole number from 1 to {}, not '{}'\n", flag, max, text));
  return value;
}

std::vector<Entry> entries_named(std::span<char* const> names) {
  std::vector entries = catalog();
  if (names.empty()) return entries;
  std::ranges::move(planted_entries(), std::back_inserter(entries));
  for (const std::string_view name : names) {
    if (std::ranges::find(entries, name, &Entry::name) != entries.end()) continue;
    std::string known;
    for (const Entry& entry : entries) known += " " + entry.name;
    refuse(fmt::format("there is no mechanism '{}', only{}\n", name, known));
  }
  std::erase_if(entries, [&](const Entry& one) { return std::ranges::count(names, one.name) == 0; });
  return entries;
}

void skip_gpu(Study& study) {
  for (Entry& entry : study.entries) {
    if (entry.engine == "cpu") continue;
    entry.make = [](const Task&) -> std::unique_ptr<Mechanism> { throw Skip("--cpu-only was given"); };
  }
}

Study parse(int argc, char** argv) {
  constexpr std::array kOptions{
      option{"turns", required_argument, nullptr, 't'}, option{"patience", required_argument, nullptr, 'p'},
      option{"cpu-only", no_argument, nullptr, 'c'}, option{"small", no_argument, nullptr, 's'}, option{}};
  Study study;
  bool is_cpu_only = false;
  for (int flag = 0; (flag = getopt_long(argc, argv, "", kOptions.data(), nullptr)) != -1;) {
    switch (flag) {
      case 't': study.trials = number("--turns", optarg, kTrialsMax); break;
      case 'p':
        study.patience = std::chrono::seconds(number("--patience", optarg, kPatienceSecondsMax));
        break;
      case 'c': is_cpu_only = true; break;
      case 's': study.is_small = true; break;
      default: refuse("");  // getopt has named the cause.
    }
  }
  study.entries = entries_named({argv + optind, argv + argc});
  if (is_cpu_only) skip_gpu(study);
  return study;
}

int run(const Study& study) {
  const shm::Mapped<Results> results(shm::create_memfd("results", sizeof(Results)), shm::Access::kReadWrite);
  // So that a study that is told to stop still prints the settings that it has completed.
  const ctl::harness::HeldSignals signals;
  try {
    supervise(study, *results, signals);
  } catch (const std::exception& error) {
    fmt::print(stderr, "perf_mechanisms: {}\n", error.what());
  }
  const Report report(study, *results);
  report.json().print();
  report.print_failures();
  return std::fflush(stdout) == 0 && report.has_passed() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace agentgpu::mechanisms

int main(int argc, char** argv) try {
  // Loading a kernel at its first launch could wait for one that is resident.
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  return agentgpu::mechanisms::run(agentgpu::mechanisms::parse(argc, argv));
} catch (const std::exception& error) {
  std::fprintf(stderr, "perf_mechanisms: %s\n", error.what());
  return EXIT_FAILURE;
}

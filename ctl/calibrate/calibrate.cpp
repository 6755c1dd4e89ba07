#include "ctl/calibrate/calibrate.hpp"

#include <fmt/format.h>

#include <list>

#include "ctl/calibrate/step_search.hpp"
#include "ctl/calibrate/timing.hpp"
#include "ctl/harness/live.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/progress.hpp"
#include "ctl/output/text.hpp"
#include "ctl/programs/source.hpp"
#include "program/compile.hpp"

namespace agentgpu::ctl {
namespace calibrate {
namespace {

// Long enough that an engine stays resident through its turn, and short enough to wait for it to leave.
constexpr std::chrono::milliseconds kParkAfter{5};

struct Calibration {
  [[nodiscard]] std::optional<uint32_t> min_batch() const {
    return gpu ? measured_min_batch(cpu, *gpu) : std::nullopt;
  }

  std::string program = {};
  std::vector<std::string> routes = {};
  std::string engine_reason = {};  // Which GPU, or why none.
  Times cpu{};
  std::optional<Times> gpu = {};
  uint64_t steps = 0;
  uint64_t compared = 0;
};

// The GPU engine if there is one, and then the CPU engine.
std::vector<std::unique_ptr<harness::Harness>> start_engines(const std::string& wanted,
                                                             const harness::Setup& setup,
                                                             const harness::HeldSignals& signals) {
  const std::string park_after_us = std::to_string(std::chrono::microseconds(kParkAfter).count());
  std::vector<std::unique_ptr<harness::Harness>> harnesses;
  for (const std::string& engine : {wanted, std::string("cpu")}) {
    harnesses.push_back(
        harness::make_live(setup, {"--engine", engine, "--park-after-us", park_after_us}, signals));
    if (harnesses.back()->engine() == "cpu") break;
  }
  return harnesses;
}

Calibration measure(const CalibrateOptions& options) {
  const harness::Setup setup{options.program, read_program(options.program), limits::kCohort};
  const program::Program program = program::compile(setup.program, setup.file);
  if (program.role == device::Role::kClaim)
    throw std::runtime_error(
        "a claim can't be calibrated, since its steps wait for amounts; name another program");
  const std::vector<Path> paths = find_paths(setup, program);

  const harness::HeldSignals signals;
  const auto harnesses = start_engines(options.engine, setup, signals);
  std::list<Timing> timings;
  for (const auto& harness : harnesses) timings.emplace_back(*harness, program, paths);
  Progress progress("Calibrating", options.repeats);
  for (uint32_t repeat = 0; repeat < options.repeats; ++repeat) {
    progress.update(repeat);
    for (Timing& timing : timings) {  // In turns, so that a change in the machine's speed falls on both.
      signals.sleep(2 * kParkAfter);
      timing.repeat();
    }
  }

  Calibration found{.program = program.name,
                    .engine_reason = harnesses.front()->engine_reason(),
                    .cpu = timings.back().times()};
  if (timings.size() > 1) found.gpu = timings.front().times();
  for (const Path& path : paths) found.routes.push_back(path.route);
  for (const Timing& timing : timings) {
    found.steps += timing.steps();
    found.compared += timing.compared();
  }
  for (const auto& harness : harnesses) harness->stop();
  return found;
}

void print_json(const CalibrateOptions& options, const Calibration& found) {
  Json routes = Json::array();
  for (const std::string& route : found.routes) routes.push(route);
  Json cohorts = Json::array();
  for (size_t i = 0; i < kSizes.size(); ++i) {
    Json cohort = Json::object();
    cohort.set("size", kSizes[i]).set("cpu_ns", found.cpu[i]);
    cohorts.push(cohort.set("cuda_ns", found.gpu ? Json((*found.gpu)[i]) : Json(nullptr)));
  }
  Json object = Json::object();
  object.set("program", found.program).set("routes", routes).set("repeats", options.repeats);
  object.set("engine", found.gpu ? "cuda" : "cpu").set("engine_reason", found.engine_reason);
  object.set("steps", found.steps).set("compared", found.compared).set("cohorts", cohorts);
  object.set("verdict", !found.gpu ? "no_gpu" : found.min_batch() ? "gpu_wins" : "gpu_never_wins");
  object.set("min_batch", found.min_batch()).print();
}

std::string verdict_of(const Calibration& found) {
  if (!found.gpu) return "No GPU was timed, so there is no K to measure: " + found.engine_reason;
  if (const std::optional<uint32_t> size = found.min_batch())
    return fmt::format("The GPU wins from cohorts of {0} on. Use --min-batch {0}.", *size);
  return fmt::format("The GPU never wins for good: the CPU is as quick or quicker at {}, the largest cohort.",
                     grouped(kSizes.back()));
}

void print_text(const CalibrateOptions& options, const Calibration& found) {
  print_row("program", found.program);
  std::string_view label = "routes";
  for (const std::string& route : found.routes) print_row(std::exchange(label, ""), route);
  if (found.gpu) print_row("gpu", found.engine_reason);
  print_row("repeats", grouped(options.repeats));
  print_row("checked", found.compared == 0 ? "nothing: time passed that could have changed the results"
                                           : fmt::format("{} of {} steps; all as expected",
                                                         grouped(found.compared), grouped(found.steps)));

  fmt::print("\n{:>6} {:>10} {:>10}\n", "cohort", "cpu us", "cuda us");
  const auto us = [](int64_t ns) { return fmt::format("{:.1f}", static_cast<double>(ns) / 1e3); };
  for (size_t i = 0; i < kSizes.size(); ++i)
    fmt::print("{:>6} {:>10} {:>10}\n", grouped(kSizes[i]), us(found.cpu[i]),
               found.gpu ? us((*found.gpu)[i]) : "-");
  fmt::print("\n{}\n", printable(verdict_of(found)));
}

}  // namespace
}  // namespace calibrate

int run_calibrate(const Options& options, const CalibrateOptions& calibrate) {
  (options.json ? calibrate::print_json : calibrate::print_text)(calibrate, calibrate::measure(calibrate));
  return kDone;
}

}  // namespace agentgpu::ctl

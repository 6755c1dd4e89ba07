#include "ctl/replay/replay.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ctl/harness/live.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/text.hpp"
#include "ctl/plan/figures.hpp"
#include "ctl/plan/workload.hpp"
#include "ctl/replay/player.hpp"
#include "shm/duration.hpp"

namespace agentgpu::ctl {
namespace replay {
namespace {

// Recordings can lie months apart, and a live replay sits through all of it.
constexpr int64_t kLiveNsMax = 24 * 3'600'000'000'000;

struct Result {
  [[nodiscard]] double per_event(uint64_t sum) const {
    return static_cast<double>(sum) / static_cast<double>(figures.events);
  }
  [[nodiscard]] std::optional<double> recovered() const {
    const plan::Bounds& bounds = figures.bounds;
    if (bounds.exact == bounds.fixed) return std::nullopt;
    return (static_cast<double>(outcome.ledger[shm::kInCohort]) - static_cast<double>(bounds.fixed)) /
           static_cast<double>(bounds.exact - bounds.fixed);
  }

  plan::Figures figures;
  shm::Policy policy;
  uint32_t clients = 0;
  std::string engine = {};
  std::string engine_reason = {};
  Outcome outcome = {};
};

// In the order of the rows. Refuses them all before any has taken time.
std::vector<shm::Policy> policies_of(const ReplayOptions& options) try {
  std::vector<shm::Policy> policies;
  for (const int64_t deadline_ns : options.sweep.deadline_ns) {
    for (const uint32_t min_batch : options.sweep.min_batch) {
      for (const std::string& name : options.policies) {
        policies.push_back({shm::kind_named(name), min_batch, options.max_batch, deadline_ns});
        shm::check(policies.back());
      }
    }
  }
  return policies;
} catch (const std::invalid_argument& error) {
  throw UsageError(error.what());
}

void check_load(const ReplayOptions& options, const plan::Load& load) {
  if (load.events.empty()) throw std::runtime_error("the load has no events; raise --sessions or --duration");
  if (options.clock == "real" && load.duration_ns > kLiveNsMax) {
    throw std::runtime_error(fmt::format(
        "the events span {}, and the real clock takes at most 24h; use --sessions or --clock virtual",
        shm::format_duration(load.duration_ns)));
  }
}

void run_one(const ReplayOptions& options, const plan::Load& load, const Script& script, Result& result) {
  result.clients = options.clients != 0 ? options.clients : clients_for(load, result.policy.deadline_ns);
  const harness::Setup setup{"replay", script.program, load.sessions, result.clients, result.policy};
  std::optional<harness::HeldSignals> signals;
  const std::unique_ptr<harness::Harness> harness =
      options.clock == "real" ? harness::make_live(setup, {"--engine", options.engine}, signals.emplace())
                              : harness::make_virtual(setup);
  result.engine = harness->engine();
  result.engine_reason = harness->engine_reason();
  result.outcome = play(*harness, setup, load, script);
  harness->stop();
}

std::vector<Result> run_all(const ReplayOptions& options) {
  if (options.clock != "real" && options.engine == "cuda")
    throw UsageError("--engine cuda needs --clock real");
  const plan::Sweep sweep = plan::checked(options.sweep, options.load);
  const std::vector<shm::Policy> policies = policies_of(options);
  const plan::Corpus corpus = plan::make_corpus(options.load, sweep);

  std::vector<Result> results;
  for (const uint32_t sessions : sweep.sessions) {
    const plan::Load load = plan::make_load(corpus, options.load, sessions);
    check_load(options, load);
    const Script script = write_script(load);
    for (const shm::Policy& policy : policies) {
      results.push_back({plan::figures_of(load, {sessions, policy.min_batch, policy.deadline_ns}), policy});
      run_one(options, load, script, results.back());
    }
  }
  return results;
}

Json json_of(const Percentiles& percentiles) {
  return Json::object()
      .set("p50", percentiles.p50_ns)
      .set("p99", percentiles.p99_ns)
      .set("max", percentiles.max_ns);
}

Json json_of(const Result& result) {
  const Outcome& outcome = result.outcome;
  return plan::json_of(result.figures)
      .set("policy", result.policy.name())
      .set("max_batch", result.policy.max_batch)
      .set("engine", result.engine)
      .set("engine_reason", result.engine_reason)
      .set("clients", result.clients)
      .set("achieved_share", result.per_event(outcome.ledger[shm::kInCohort]))
      .set("recovered", result.recovered())
      .set("in_cohort", outcome.ledger[shm::kInCohort])
      .set("fallback", outcome.ledger[shm::kFallback])
      .set("late", outcome.ledger[shm::kLate])
      .set("answered_late", outcome.answered_late)
      .set("margin_ns", outcome.ledger[shm::kMarginNs])
      .set("latency_ns", json_of(outcome.latency))
      .set("send_lag_ns", json_of(outcome.lag))
      .set("cpu_seconds_per_event", result.per_event(outcome.cpu_ns) / 1e9);
}

void print_json(const ReplayOptions& options, const std::vector<Result>& results) {
  Json rows = Json::array();
  for (const Result& result : results) rows.push(json_of(result));
  Json object = results.size() == 1 ? json_of(results.front()) : Json::object();
  object.set("clock", options.clock).set("rows", rows).print();
}

std::vector<std::string> cells_of(const Result& result) {
  const Outcome& outcome = result.outcome;
  const plan::Setting& setting = result.figures.setting;
  const auto percent = [&](uint64_t part) { return fmt::format("{:.2f}%", 100 * result.per_event(part)); };
  const auto ms = [](int64_t ns) { return fmt::format("{:.3f}", static_cast<double>(ns) / 1e6); };
  const std::optional<double> recovered = result.recovered();
  return {setting.sessions == plan::kAsRecorded ? "recorded" : grouped(setting.sessions),
          shm::format_duration(setting.deadline_ns),
          grouped(setting.min_batch),
          std::string(result.policy.name()),
          percent(result.figures.bounds.fixed),
          percent(result.figures.bounds.exact),
          percent(result.figures.bounds.upper),
          percent(outcome.ledger[shm::kInCohort]),
          recovered ? fmt::format("{:.2f}", *recovered) : "-",
          percent(outcome.ledger[shm::kFallback]),
          percent(outcome.ledger[shm::kLate]),
          ms(static_cast<int64_t>(outcome.ledger[shm::kMarginNs])),
          ms(outcome.latency.p50_ns),
          ms(outcome.latency.p99_ns),
          fmt::format("{:.1f}", result.per_event(outcome.cpu_ns) / 1e3)};
}

void print_text(const ReplayOptions& options, const std::vector<Result>& results) {
  Table table{{"sessions", "deadline", "K", "policy", "F", "P*", "U", "A", "R", "fallback", "late",
               "margin ms", "p50 ms", "p99 ms", "CPU us"}};
  uint64_t events = 0;
  int64_t lag_ns = 0;
  for (const Result& result : results) {
    table.push_back(cells_of(result));
    events += result.figures.events;
    lag_ns = std::max(lag_ns, result.outcome.lag.p99_ns);
  }
  print_row("clock", options.clock);
  print_row("engine", fmt::format("{} ({})", results.front().engine, results.front().engine_reason));
  print_row("checked", fmt::format("{} decisions; all as expected", grouped(events)));
  if (options.clock == "real" || lag_ns > 0)
    print_row("sender", fmt::format("99% of the events left within {} us of their time",
                                    grouped((lag_ns + 999) / 1000)));
  fmt::print("\n");
  print_table(table);
  fmt::print(
      "\nThe share of events in cohorts: F with fixed windows, P* at best, U as an upper bound, A as "
      "achieved.\n"
      "R is (A - F) / (P* - F). Latency counts from an event's time, and CPU time is for one event.\n");
  if (options.clock == "real")
    fmt::print("Other work on the engine's core raises the margin by which it acts early, which lowers A.\n");
}

}  // namespace
}  // namespace replay

int run_replay(const Options& options, const ReplayOptions& replay) {
  (options.json ? replay::print_json : replay::print_text)(replay, replay::run_all(replay));
  return kDone;
}

}  // namespace agentgpu::ctl

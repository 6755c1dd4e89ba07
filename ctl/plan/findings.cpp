#include "ctl/plan/findings.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <utility>

#include "ctl/output/progress.hpp"
#include "ctl/plan/workload.hpp"

namespace agentgpu::ctl::plan {
namespace {

constexpr double kOnsetShare = 0.01;
// A trace holds only the model's replies. A tool's result or a user's message follows each, so half is all.
constexpr double kBusyCoreShare = 0.5;
constexpr double kGpuShareMin = 0.5;  // Below it, the fallbacks would be most of a GPU's work.

// Where the largest routes, with twice the onset's share between them, average K events a deadline.
double sessions_past_onset(const Corpus& corpus, const Setting& setting) {
  std::vector<uint64_t> calls = corpus.calls_by_route();
  std::ranges::sort(calls, std::greater());
  double share = 0;
  double total = 0;
  for (size_t route = 0; total < 2 * kOnsetShare; ++route) {
    share = static_cast<double>(calls[route]) / static_cast<double>(corpus.calls());
    total += share;
  }
  return setting.min_batch / (share * corpus.events_per_ns(1) * static_cast<double>(setting.deadline_ns));
}

// Bisects on the solver's answers, since cohorts appear well before a route averages K events a deadline.
std::optional<uint32_t> find_onset(const Corpus& corpus, Setting setting, uint64_t seed) {
  if (setting.min_batch == 1) return 1;
  if (!corpus.has_length() || setting.deadline_ns == 0) return std::nullopt;
  uint32_t low = 1;
  auto high =
      static_cast<uint32_t>(std::min(std::ceil(sessions_past_onset(corpus, setting)), kSessionsMax + 1.0));
  while (low + high / 50 < high) {
    setting.sessions = static_cast<uint32_t>(std::sqrt(static_cast<double>(low) * high));
    const std::optional<Shares> shares = sampled_shares(corpus, setting, seed);
    // With so many events in a deadline, chance brings cohorts forward by little.
    if (!shares) break;
    if (shares->exact >= kOnsetShare) {
      high = setting.sessions;
    } else {
      low = setting.sessions + 1;
    }
  }
  return high <= kSessionsMax ? std::optional(high) : std::nullopt;
}

std::vector<RouteShares> route_shares(const Load& load, const Setting& setting) {
  std::vector<uint64_t> events(load.routes.size());
  for (const Event& event : load.events) ++events[event.route];
  const std::vector<Bounds> bounds = solve_each_route(load, setting.min_batch, setting.deadline_ns);
  std::vector<RouteShares> routes;
  routes.reserve(bounds.size());
  for (size_t route = 0; route < bounds.size(); ++route) {
    routes.push_back({load.routes[route], events[route], shares_of(bounds[route], events[route])});
  }
  std::ranges::stable_sort(routes, std::greater(), &RouteShares::events);
  return routes;
}

Verdict judge(std::optional<double> core_share, double exact_share) {
  if (!core_share) return Verdict::kUnknown;
  if (*core_share < kBusyCoreShare) return Verdict::kOneCore;
  return exact_share < kGpuShareMin ? Verdict::kMoreCores : Verdict::kTryGpu;
}

// Fills in the rows, and keeps the load of the most sessions.
void solve_rows(const Corpus& corpus, const LoadOptions& options, const Sweep& sweep, Findings& findings) {
  Progress progress("Solving", sweep.size());
  std::map<std::pair<int64_t, uint32_t>, std::optional<uint32_t>> onsets;
  for (const uint32_t sessions : sweep.sessions) {
    Load load = make_load(corpus, options, sessions);
    for (const int64_t deadline_ns : sweep.deadline_ns) {
      for (const uint32_t min_batch : sweep.min_batch) {
        const Setting setting{sessions, min_batch, deadline_ns};
        const auto [onset, is_new] = onsets.try_emplace({deadline_ns, min_batch});
        if (is_new) onset->second = find_onset(corpus, setting, options.seed);
        findings.rows.push_back({figures_of(load, setting), onset->second});
        progress.update(findings.rows.size());
      }
    }
    if (sessions == std::ranges::max(sweep.sessions)) findings.load = std::move(load);
  }
}

}  // namespace

std::optional<Shares> sampled_shares(const Corpus& corpus, const Setting& setting, uint64_t seed) {
  constexpr double kEventsWanted = 50'000;
  constexpr double kDeadlinesWanted = 200;
  constexpr double kDeadlinesMin = 10;
  constexpr double kSampleEventsMax = 1'000'000;
  constexpr double kSampleNsMax = 1e17;

  const double rate = corpus.events_per_ns(setting.sessions);
  const auto deadline_ns = static_cast<double>(setting.deadline_ns);
  const double wanted_ns = std::max(kEventsWanted / rate, kDeadlinesWanted * deadline_ns);
  const double duration_ns = std::min({wanted_ns, kSampleEventsMax / rate, kSampleNsMax});
  if (duration_ns < std::max(kDeadlinesMin * deadline_ns, 1.0)) return std::nullopt;
  return figures_of(corpus.generate(setting.sessions, static_cast<int64_t>(duration_ns), seed), setting)
      .shares;
}

Findings analyse(const Corpus& corpus, const LoadOptions& options, const Sweep& sweep) {
  Findings findings{};
  solve_rows(corpus, options, sweep, findings);
  findings.best = std::ranges::max(
      findings.rows, {}, [](const Row& row) { return std::pair(row.setting.sessions, row.shares.exact); });

  const Row& best = findings.best;
  const bool is_recorded = best.setting.sessions == kAsRecorded;
  findings.routes = route_shares(findings.load, best.setting);
  findings.step_cost = measure_step_cost(is_recorded ? findings.load.sessions : best.setting.sessions);
  if (best.events_per_second > 0)
    findings.core_share = *best.events_per_second * findings.step_cost.cpu_ns / 1e9;
  findings.verdict = judge(findings.core_share, best.shares.exact);
  return findings;
}

}  // namespace agentgpu::ctl::plan

// What a daemon did between two snapshots.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "shm/snapshot.hpp"

namespace agentgpu::ctl::monitor {

struct Sample {
  struct Route {
    std::string_view label;
    uint64_t cohorts;
    uint64_t steps;
    const shm::RouteCounters* ever;

    [[nodiscard]] std::optional<double> mean() const {
      if (cohorts == 0) return std::nullopt;
      return static_cast<double>(steps) / static_cast<double>(cohorts);
    }
  };

  [[nodiscard]] double per_second(uint64_t count) const {
    return 1e9 * static_cast<double>(count) / static_cast<double>(now.taken_ns - before.taken_ns);
  }
  [[nodiscard]] double rate(size_t counter) const {
    return per_second(now.totals[counter] - before.totals[counter]);
  }
  [[nodiscard]] double step_rate() const {
    double sum = 0;
    for (size_t status = 0; status < shm::kStatusCount; ++status) sum += rate(status);
    return sum;
  }
  [[nodiscard]] shm::Histogram latency() const { return now.latency.since(before.latency); }

  [[nodiscard]] bool has_ledger() const { return now.ledger && before.ledger; }
  [[nodiscard]] uint64_t events(size_t fate) const { return (*now.ledger)[fate] - (*before.ledger)[fate]; }

  // These need a journal.
  [[nodiscard]] double commit_rate() const {
    return per_second(now.journal->figures.commits - before.journal->figures.commits);
  }
  [[nodiscard]] shm::Histogram commit_time() const {
    return now.journal->commit_time.since(before.journal->commit_time);
  }

  [[nodiscard]] const char* engine_state() const {
    if (now.lacks_leader()) return "out of reach";
    return now.is_stuck() ? "stuck" : now.is_parked && rate(shm::kRounds) == 0 ? "parked" : "running";
  }

  // The busiest first.
  [[nodiscard]] std::vector<Route> routes() const {
    std::vector<Route> routes;
    for (const shm::Snapshot::Route& route : now.routes) {
      const auto found =
          std::ranges::lower_bound(before.routes, route.number, {}, &shm::Snapshot::Route::number);
      const bool goes_on = found != before.routes.end() && found->number == route.number &&
                           found->label == route.label && found->counters.cohorts <= route.counters.cohorts &&
                           found->counters.steps <= route.counters.steps;
      const shm::RouteCounters earlier = goes_on ? found->counters : shm::RouteCounters{};
      routes.push_back({route.label, route.counters.cohorts - earlier.cohorts,
                        route.counters.steps - earlier.steps, &route.counters});
    }
    std::ranges::sort(routes, std::greater(), [](const Route& route) {
      return std::tie(route.steps, route.ever->steps, route.label);
    });
    return routes;
  }

  // Of one run of one daemon.
  shm::Snapshot before;
  shm::Snapshot now;
};

}  // namespace agentgpu::ctl::monitor

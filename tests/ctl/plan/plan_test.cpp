// The solver against the definitions, and generated loads against the study's description.
#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "ctl/plan/bounds.hpp"
#include "ctl/plan/corpus.hpp"
#include "ctl/plan/options.hpp"

namespace agentgpu::ctl::plan {
namespace {

constexpr int64_t kMs = 1'000'000;
constexpr int64_t kSecond = 1000 * kMs;

struct Case {
  Case(uint64_t seed, size_t events_max, uint64_t span_max, uint32_t min_batch_max) {
    std::mt19937_64 random(seed);
    load.routes.resize(1 + random() % 3);
    const uint64_t span = 1 + random() % span_max;
    const int64_t origin =
        random() % 2 == 0 ? 0 : 1'700'000'000 * kSecond;  // Beyond what a double tells apart.
    load.events.resize(random() % (events_max + 1));
    for (Event& event : load.events) {
      event = {origin + static_cast<int64_t>(random() % span),
               static_cast<uint32_t>(random() % load.routes.size()), 0};
    }
    std::ranges::sort(load.events, {}, &Event::time_ns);
    min_batch = static_cast<uint32_t>(1 + random() % min_batch_max);
    deadline_ns = static_cast<int64_t>(random() % (span / 2 + 2));
  }

  // A bit for each event of the route that may start at that time.
  [[nodiscard]] uint32_t waiting(uint32_t route, int64_t now_ns) const {
    uint32_t set = 0;
    for (size_t at = 0; at < load.events.size(); ++at) {
      const Event& event = load.events[at];
      if (event.route == route && event.time_ns <= now_ns && now_ns <= event.time_ns + deadline_ns)
        set |= 1U << at;
    }
    return set;
  }

  // By set of events: whether they are a cohort at any nanosecond.
  [[nodiscard]] std::vector<bool> cohorts() const {
    std::vector<bool> is_cohort(size_t{1} << load.events.size());
    for (const Event& event : load.events) {
      for (int64_t wait_ns = 0; wait_ns <= deadline_ns; ++wait_ns) {
        const uint32_t all = waiting(event.route, event.time_ns + wait_ns);
        for (uint32_t some = all; some != 0; some = (some - 1) & all) {
          if (std::popcount(some) >= static_cast<int>(min_batch)) is_cohort[some] = true;
        }
      }
    }
    return is_cohort;
  }

  // Tries every family of disjoint cohorts, of consecutive events or not.
  [[nodiscard]] Bounds brute_force() const {
    const std::vector<bool> is_cohort = cohorts();
    std::vector<uint64_t> best(is_cohort.size());
    uint32_t in_any = 0;
    for (uint32_t all = 0; all < best.size(); ++all) {
      if (is_cohort[all]) in_any |= all;
      for (uint32_t some = all; some != 0; some = (some - 1) & all) {
        if (is_cohort[some]) best[all] = std::max(best[all], best[all ^ some] + std::popcount(some));
      }
    }
    return {in_full_windows(), best.back(), static_cast<uint64_t>(std::popcount(in_any))};
  }

  [[nodiscard]] uint64_t in_full_windows() const {
    if (deadline_ns == 0) return 0;
    return std::ranges::count_if(load.events, [&](const Event& a) {
      const auto is_with_a = [&](const Event& b) {
        return a.route == b.route && a.time_ns / deadline_ns == b.time_ns / deadline_ns;
      };
      return std::ranges::count_if(load.events, is_with_a) >= min_batch;
    });
  }

  Load load;
  uint32_t min_batch;
  int64_t deadline_ns;
};

TEST_CASE("F, P* and U match brute force, with ties and events on the deadline") {
  int all_differ = 0;
  int hang_on_the_deadline = 0;
  for (uint64_t seed = 0; seed < 4000; ++seed) {
    CAPTURE(seed);
    const Case c(seed, 10, 16, 4);
    const Bounds expected = c.brute_force();
    const Bounds bounds = solve(c.load, c.min_batch, c.deadline_ns);
    REQUIRE(bounds.fixed == expected.fixed);
    REQUIRE(bounds.exact == expected.exact);
    REQUIRE(bounds.upper == expected.upper);
    all_differ += bounds.fixed < bounds.exact && bounds.exact < bounds.upper;
    hang_on_the_deadline +=
        c.deadline_ns > 0 && solve(c.load, c.min_batch, c.deadline_ns - 1).exact < bounds.exact;
  }
  CHECK(all_differ > 40);
  CHECK(hang_on_the_deadline > 400);
}

TEST_CASE("F <= P* <= U, and P* falls with neither more time nor a smaller K") {
  for (uint64_t seed = 0; seed < 500; ++seed) {
    CAPTURE(seed);
    Case c(seed, 2000, 5000, 40);
    c.deadline_ns /= 10;
    const Bounds bounds = solve(c.load, c.min_batch, c.deadline_ns);
    REQUIRE(bounds.fixed <= bounds.exact);
    REQUIRE(bounds.exact <= bounds.upper);
    REQUIRE(bounds.upper <= c.load.events.size());
    REQUIRE(solve(c.load, c.min_batch, c.deadline_ns + 1).exact >= bounds.exact);
    REQUIRE(solve(c.load, c.min_batch + 1, c.deadline_ns).exact <= bounds.exact);
  }
}

TEST_CASE("the primary load gives the study's rows within 1.5 points") {
  struct Published {
    int64_t deadline_ms;
    uint32_t min_batch;
    double fixed, exact, upper;
  };
  const Load load = Corpus::primary().generate(kPrimarySessions, kDurationNs, LoadOptions().seed);
  const auto events = static_cast<double>(load.events.size());
  CHECK(std::abs(events - 651'120) < 4 * std::sqrt(events));
  CHECK(load.sessions == load.events.size());
  for (const Published& row : {Published{50, 256, 30.19, 43.00, 45.85},
                               {25, 128, 29.58, 42.93, 45.52},
                               {10, 64, 3.55, 12.40, 15.34},
                               {50, 128, 48.04, 48.39, 48.45},
                               {100, 256, 47.98, 47.98, 47.98},
                               {25, 256, 0, 0, 0}}) {
    CAPTURE(row.exact);
    const Bounds bounds = solve(load, row.min_batch, row.deadline_ms * kMs);
    CHECK(std::abs(100 * static_cast<double>(bounds.fixed) / events - row.fixed) <= 1.5);
    CHECK(std::abs(100 * static_cast<double>(bounds.exact) / events - row.exact) <= 1.5);
    CHECK(std::abs(100 * static_cast<double>(bounds.upper) / events - row.upper) <= 1.5);
  }
}

// Each call has a route of its own. The sessions last 1 s and 99 s, and one has a gap longer than the loads.
const std::vector<Corpus::Call> calls{{0, 0},           {kSecond, 1},     {2 * kSecond, 2},
                                      {2 * kSecond, 3}, {5 * kSecond, 4}, {99 * kSecond, 5}};
const Corpus corpus({{calls.begin(), calls.begin() + 2}, {calls.begin() + 2, calls.end()}},
                    std::vector<std::string>(6));

TEST_CASE("each call of a generated load is a Poisson process from its first moment on") {
  // 100,000 sessions of 50 s on average arrive at 2,000 a second, so each call comes 10 times in 10 ms.
  const Load load = corpus.generate(100'000, 10 * kSecond, 7);
  std::vector<std::vector<double>> counts(calls.size(), std::vector<double>(1000));
  for (const Event& event : load.events) ++counts.at(event.route).at(event.time_ns / (10 * kMs));
  for (const std::vector<double>& bins : counts) {
    for (const auto half : {bins.begin(), bins.begin() + 500}) {
      const double mean = std::reduce(half, half + 500) / 500;
      const double variance = std::inner_product(half, half + 500, half, 0.0) / 500 - mean * mean;
      CHECK(std::abs(mean - 10) < 0.6);  // Both are four standard errors.
      CHECK(std::abs(variance - 10) < 2.6);
    }
  }
}

TEST_CASE("a generated session makes those of its recording's calls that fall within the load") {
  const Load load = corpus.generate(1000, 10 * kSecond, 7);
  REQUIRE(std::ranges::is_sorted(load.events, {}, &Event::time_ns));
  std::vector<std::vector<Event>> sessions(load.sessions);
  for (const Event& event : load.events) sessions.at(event.session).push_back(event);
  REQUIRE(sessions.size() > 250);
  for (const std::vector<Event>& session : sessions) {
    const Event& first = session.at(0);
    std::vector<std::pair<int64_t, uint32_t>> expected;
    for (const Corpus::Call& call : calls) {
      const int64_t time_ns = first.time_ns - calls[first.route].time_ns + call.time_ns;
      if ((call.route < 2) == (first.route < 2) && time_ns >= 0 && time_ns < load.duration_ns) {
        expected.emplace_back(time_ns, call.route);
      }
    }
    REQUIRE(std::ranges::equal(session, expected, {},
                               [](const Event& e) { return std::pair(e.time_ns, e.route); }));
  }
}

TEST_CASE("a seed gives the same load with every compiler and library") {
  const auto checksum = [](uint64_t seed) {
    uint64_t sum = 0;
    for (const Event& event : corpus.generate(10'000, 10 * kSecond, seed).events) {
      sum = ((sum * 31 + event.time_ns) * 31 + event.route) * 31 + event.session;
    }
    return sum;
  };
  CHECK(checksum(1) == 11758590935841975498U);
  CHECK(checksum(2) != checksum(1));
}

}  // namespace
}  // namespace agentgpu::ctl::plan

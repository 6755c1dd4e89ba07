// When events run under each policy, and how the ledger accounts for them.
#include <map>
#include <random>

#include "device/cohorts/waiting_events.hpp"
#include "device/cpu/cpu_team.hpp"
#include "tests/device/rig.hpp"

namespace agentgpu::test {
namespace {

using Kind = shm::Policy::Kind;
using Times = std::map<uint64_t, int64_t>;  // By session.

// Each of its events has a route of its own.
constexpr std::string_view kSorter = R"(
name = "sorter"
start = "sorting"
vars = { n = 0 }
events = { a = [], b = [], c = [] }
states.sorting = {}
rules = [{ on = "a", set = { n = "1" } }, { on = "b", set = { n = "2" } }, { on = "c", set = { n = "3" } }]
)";
constexpr std::array kSorted{"a", "b", "c"};

struct Fates {
  uint64_t in_cohort = 0, fallback = 0, late = 0, refused = 0, waiting = 0;
  bool operator==(const Fates&) const = default;
};

class CohortRig : public Rig {
 public:
  CohortRig(TeamKind team, shm::Policy policy) : Rig(team, {.sessions_max = 20'000, .policy = policy}) {
    load(kSorter);
  }

  void open_all(uint64_t sessions, const char* program = "counter") {
    for (uint64_t id = 0; id < sessions; ++id) {
      REQUIRE(open(one, id, program));
      if (id % 1000 == 999) drain(one);
    }
    drain(one);
  }

  // When each session's sender got a decision, up to `until_ns`.
  Times hear_until(int64_t until_ns) {
    Times times;
    for (bool more = true;; more = advance_ns(until_ns)) {
      for (Channel* channel : {&one, &two}) {
        for (const Heard& heard : drain(*channel)) {
          if (!heard.has(AGENTGPU_NOTICE)) CHECK(times.emplace(heard.session.low, now_ns()).second);
        }
      }
      if (!more) return times;
    }
  }

  [[nodiscard]] Fates fates() const {
    const auto& ledger = counters().ledger.entries;
    const Fates fates{ledger[shm::kInCohort], ledger[shm::kFallback], ledger[shm::kLate],
                      ledger[shm::kRefusedEvent], ledger[shm::kWaiting]};
    CHECK(ledger[shm::kAdmitted] ==
          fates.in_cohort + fates.fallback + fates.late + fates.refused + fates.waiting);
    return fates;
  }

  Channel& one = connect();
  Channel& two = connect();
};

struct Arrival {
  int64_t time_ns;
  size_t route;
};

// The policies in a few plain lines, for cohorts of any size. An event's session is its number.
std::pair<Times, Fates> model(const std::vector<Arrival>& arrivals, const shm::Policy& policy) {
  Times starts;
  Fates fates;
  for (size_t oldest = 0; oldest < arrivals.size(); ++oldest) {
    if (starts.contains(oldest)) continue;
    const int64_t time_ns = arrivals[oldest].time_ns;
    const int64_t window_end_ns = (time_ns / policy.deadline_ns + 1) * policy.deadline_ns - 1;
    const std::array due{time_ns, window_end_ns, time_ns + policy.deadline_ns};
    const int64_t due_ns = due.at(static_cast<size_t>(policy.kind));
    std::vector<size_t> cohort;
    for (size_t i = oldest; i < arrivals.size() && arrivals[i].time_ns <= due_ns; ++i) {
      if (arrivals[i].route == arrivals[oldest].route && !starts.contains(i)) cohort.push_back(i);
    }
    const bool is_cohort = cohort.size() >= policy.min_batch;
    cohort.resize(is_cohort ? cohort.size() : 1);
    (is_cohort ? fates.in_cohort : fates.fallback) += cohort.size();
    for (const size_t i : cohort) starts[i] = due_ns;
  }
  return {starts, fates};
}

TEST_CASE("each event starts when a plain model of its policy says, with ties and on the very deadline") {
  on_every_team([](TeamKind team) {
    for (uint32_t seed = 0; seed < (team == TeamKind::kKernel ? 3U : 18U); ++seed) {
      CAPTURE(seed);
      std::mt19937 random(seed);
      const shm::Policy policy{static_cast<Kind>(seed % 3), 2 + seed % 4, limits::kCohort, 3 + seed % 5};
      CohortRig rig(team, policy);
      std::vector<Arrival> arrivals(team == TeamKind::kKernel ? 30 : 120);
      rig.open_all(arrivals.size(), "sorter");
      Times starts;
      for (size_t i = 0; i < arrivals.size(); ++i) {
        const bool is_tie = random() % 2 == 0;
        if (!is_tie) {
          const int64_t time_ns = rig.now_ns() + 1 + static_cast<int64_t>(random() % 2);
          starts.merge(rig.hear_until(time_ns - 1));
          rig.skip_to_ns(time_ns);
        }
        arrivals[i] = {rig.now_ns(), std::min(random() % 3, random() % 3)};
        REQUIRE(rig.send(random() % 2 == 0 ? rig.one : rig.two, i, kSorted.at(arrivals[i].route)));
      }
      starts.merge(rig.hear_until(rig.now_ns() + policy.deadline_ns));
      const auto [expected_starts, expected_fates] = model(arrivals, policy);
      CHECK(starts == expected_starts);
      CHECK(rig.fates() == expected_fates);
    }
  });
}

TEST_CASE("a deadline counts from the submit") {
  on_every_team([](TeamKind team) {
    CohortRig rig(team, {Kind::kCohort, 4, 8, 100});
    rig.open_all(3);
    for (const int64_t id : {0, 1, 2}) {
      rig.skip_to_ns(std::array{1000, 1001, 1060}.at(id));
      rig.send(rig.one, id, "add");
    }
    rig.skip_to_ns(1101);
    CHECK(rig.hear_until(2000) == Times{{0, 1101}, {1, 1101}, {2, 1160}});
    CHECK(rig.fates() == Fates{.fallback = 2, .late = 1});
  });
}

TEST_CASE("a session's next input or timer brings out its waiting event first") {
  on_every_team([](TeamKind team) {
    CohortRig rig(team, {Kind::kCohort, 4, 8, 50 * device::kNsPerMs});
    rig.open(rig.one, 1, "counter", {{"ring_ms", 10}});
    rig.only(rig.one);
    rig.send(rig.one, 1, "add", {{"a", 1}});
    CHECK(rig.drain(rig.one).empty());
    rig.send(rig.two, 1, "add", {{"a", 10}});
    CHECK(rig.only(rig.one).values[0] == 1);
    CHECK(rig.fates() == Fates{.fallback = 1, .waiting = 1});

    rig.pass(10);
    CHECK(rig.only(rig.two).values[0] == 11);
    CHECK(state_of(rig.one, rig.drain(rig.one).back()) == "rung");

    rig.send(rig.one, 1, "add", {{"a", 100}});
    rig.send(rig.one, 2, "add");
    CHECK(rig.only(rig.one).reason == AGENTGPU_REASON_NO_SESSION);
    Rig::submit(rig.one, close({1, 0}));
    const std::vector<Heard> heard = rig.drain(rig.one);
    REQUIRE(heard.size() == 2);
    CHECK(heard[0].values[0] == 111);
    CHECK(rig.fates() == Fates{.fallback = 3, .refused = 1});
  });
}

TEST_CASE("a full cohort goes at once, with the earliest deadlines, however few steps a round has") {
  on_every_team([](TeamKind team) {
    CohortRig rig(team, {Kind::kCohort, 500, 700, 1000});
    rig.open_all(720);
    Times expected;
    const auto send = [&](Channel& channel, uint64_t first, uint64_t end, int64_t start_ns) {
      for (uint64_t id = first; id < end; ++id) {
        rig.send(channel, id, "add");
        expected[id] = start_ns;
      }
    };
    send(rig.one, 0, 690, 20);
    rig.run();
    rig.skip_to_ns(10);
    send(rig.two, 690, 700, 20);
    rig.skip_to_ns(20);
    send(rig.one, 700, 720, 1020);
    CHECK(rig.hear_until(2000) == expected);
    CHECK(rig.fates() == Fates{.in_cohort = 700, .fallback = 20});
    const auto is_the_cohort = [](const shm::RouteCounters& route) {
      return route.steps == 720 && route.largest == 700;
    };
    CHECK(std::ranges::count_if(rig.counters().routes, is_the_cohort) == 1);
  });
}

TEST_CASE("a window above the largest cohort is split so that none is left over") {
  on_every_team([](TeamKind team) {
    CohortRig rig(team, {Kind::kWindow, 60, 100, 1000});
    rig.open_all(210);
    for (uint64_t id = 0; id < 210; ++id) rig.send(rig.one, id, "add");
    CHECK(rig.hear_until(998).empty());
    CHECK(rig.hear_until(999).size() == 210);
    CHECK(rig.fates() == Fates{.in_cohort = 210});
  });
}

TEST_CASE("a waiting event neither stalls its client's ring nor loses its fields there") {
  static constexpr int64_t kWide = int64_t{1} << 50;
  on_every_team([](TeamKind team) {
    CohortRig rig(team, {Kind::kCohort, 1000, 1024, 1000});
    constexpr uint64_t kSessions = 2500;
    rig.open_all(kSessions);
    size_t answered = 0;
    const auto hear = [&] {
      for (const Heard& heard : rig.drain(rig.one)) {
        CHECK(heard.values[0] == 6 * kWide + static_cast<int64_t>(heard.session.low));
        ++answered;
      }
    };
    // These take 3 slots each, so some lie across the ring's end.
    for (uint64_t id = 0; id < kSessions; ++id) {
      REQUIRE(rig.send(
          rig.one, id, "add",
          {{"a", kWide}, {"b", kWide}, {"c", kWide}, {"d", kWide}, {"e", kWide}, {"f", kWide}, {"h", id}}));
      if (id % 100 == 0) hear();
    }
    rig.skip_to_ns(1000);
    hear();
    CHECK(answered == kSessions);

    rig.send(rig.one, 0, "finish");
    for (uint32_t i = 0; i <= device::WaitingEvents<device::CpuTeam>::kSpanMax; ++i) {
      if (i % 1000 == 0) CHECK(rig.drain(rig.one).size() == std::min(i, 1000U));
      REQUIRE(Rig::submit(rig.one, resume({1, 0})));
    }
    CHECK(std::ranges::count(rig.drain(rig.one), true,
                             [](const Heard& one) { return one.has(AGENTGPU_FINAL); }) == 1);
  });
}

TEST_CASE("a client that doesn't read still has room for its waiting events, and holds up no other's") {
  on_every_team([](TeamKind team) {
    CohortRig rig(team, {Kind::kCohort, 101, 1024, 1000});
    rig.open_all(102);
    for (uint64_t id = 0; id < 100; ++id) rig.send(rig.one, id, "add", {{"a", int64_t{1} << 40}});
    size_t sent = 100;
    for (size_t before = 0; sent > before; rig.run()) {
      for (before = sent; Rig::submit(rig.one, inspect({101, 0}));) ++sent;
    }
    rig.send(rig.two, 100, "add");
    rig.advance_ns(1000);
    rig.advance_ns(1000);
    CHECK(rig.only(rig.two).status == AGENTGPU_APPLIED);
    CHECK(rig.fates().waiting == 0);
    const std::vector<Heard> heard = rig.drain(rig.one);
    CHECK(std::ranges::count(heard, false, [](const Heard& one) { return one.has(AGENTGPU_NOTICE); }) ==
          sent);
  });
}

TEST_CASE("the waiting events of a client that is removed count as refused, and join no cohort") {
  on_every_team([](TeamKind team) {
    CohortRig rig(team, {Kind::kCohort, 3, 8, 1000});
    rig.open_all(3);
    Channel& leaver = rig.connect();
    rig.send(leaver, 0, "add", {{"a", 1}});
    rig.send(leaver, 1, "add", {{"a", 1}});
    rig.run();
    rig.skip_to_ns(10);
    rig.send(rig.one, 2, "add");
    rig.run();
    rig.disconnect(leaver);
    rig.run();
    CHECK(rig.fates() == Fates{.refused = 2, .waiting = 1});
    rig.send(rig.one, 0, "add", {{"a", 5}});
    CHECK(rig.hear_until(2000) == Times{{0, 1010}, {2, 1010}});
    CHECK(rig.fates() == Fates{.fallback = 2, .refused = 2});
    CHECK(rig.ask(rig.one, resume({0, 0})).values[0] == 5);
  });
}

TEST_CASE("the events of a client that has left wait no longer") {
  on_every_team([](TeamKind team) {
    CohortRig rig(team, {Kind::kCohort, 4, 8, 1000});
    rig.open_all(3);
    rig.send(rig.one, 0, "add");
    for (const uint64_t id : {1, 2}) rig.send(rig.two, id, "add");
    rig.run();
    rig.segment_of(rig.two).has_left = 1;
    rig.run();
    CHECK(rig.hear_until(2000) == Times{{0, 1000}, {1, 0}, {2, 0}});
  });
}

TEST_CASE("only so much work of long rules waits, and the rest runs within its share") {
  std::string sum = "n";
  for (int term = 0; term < 3000; ++term) sum += " + n / 3";
  const std::string text = R"(
name = "long"
start = "idle"
vars = { n = 0 }
events = { go = [], loop = [] }
states.idle.rules = [{ on = "go", set = { n = "0" } }, { on = "loop", goto = "busy" }]
states.busy.rules = [{ when = "n > 9", goto = "idle" }, { goto = "busy", set = { n = ")" +
                           sum + R"( + 1" } }]
)";
  on_every_team([&](TeamKind team) {
    CohortRig rig(team, {Kind::kCohort, 1024, 1024, 1000});
    rig.load(text);
    rig.open_all(500, "long");
    const auto flood = [&] {
      for (uint64_t id = 0; id < 500; ++id) rig.send(rig.one, id, "go");
      rig.run();
      const uint64_t waiting = rig.fates().waiting;
      CHECK(rig.hear_until(rig.now_ns() + 2000).size() == 500);
      return waiting;
    };
    const uint64_t waiting = flood();
    CHECK(waiting > 0);
    CHECK(waiting < 250);
    CHECK(flood() == waiting);
  });
}

TEST_CASE("a tail that would overwrite a waiting event is rubbish") {
  on_every_team([](TeamKind team) {
    CohortRig rig(team, {Kind::kCohort, 3, 8, 1000});
    rig.open_all(1);
    rig.send(rig.two, 0, "add");
    rig.run();
    rig.segment_of(rig.two).inputs.tail += limits::kInputSlots;
    rig.run();
    CHECK(rig.two.closure() == shm::Closure::kBadInputTail);
  });
}

}  // namespace
}  // namespace agentgpu::test

// The table, timers and notices, where the oracle's endless room doesn't reach.
#include <map>
#include <random>

#include "tests/device/rig.hpp"

namespace agentgpu::test {
namespace {

bool exists(Rig& rig, Channel& channel, uint64_t id) {
  Rig::submit(channel, inspect({id, 0}));
  return rig.only(channel).status == AGENTGPU_APPLIED;
}

TEST_CASE("a full table refuses opens, until a final session that isn't kept gives way") {
  on_every_team([](TeamKind team) {
    Rig rig(team, {.sessions_max = 4});
    Channel& channel = rig.connect();
    Input kept = open(Session{0, 0}, 0);
    kept.flags = AGENTGPU_KEEP;
    Rig::submit(channel, kept, "counter");
    for (uint64_t id = 1; id < 5; ++id) Rig::open(channel, id, "counter");
    std::map<uint8_t, int> reasons;
    for (const Decision& decision : rig.drain(channel)) ++reasons[decision.reason];
    CHECK(reasons == std::map<uint8_t, int>{{AGENTGPU_REASON_NONE, 4}, {AGENTGPU_REASON_TABLE_FULL, 1}});

    for (const uint64_t id : {0, 2, 1}) {
      Rig::send(channel, id, "finish");
      CHECK(rig.only(channel).status == AGENTGPU_APPLIED);
    }
    Rig::open(channel, 2, "counter");
    CHECK(rig.only(channel).status == AGENTGPU_DUPLICATE);
    // A program with records of another size can use the room.
    rig.load("name = 'big'\nstart = 's'\nvars = { a = 1, b = 1, c = 1, d = 1, e = 1, f = 1 }\n[states.s]");
    Rig::open(channel, 10, "big");
    CHECK(rig.only(channel).status == AGENTGPU_APPLIED);
    CHECK(exists(rig, channel, 0));
    CHECK(exists(rig, channel, 1));
    CHECK_FALSE(exists(rig, channel, 2));
    CHECK(rig.total(shm::kEvicted) == 1);
  });
}

TEST_CASE("a table that is always full keeps finding its sessions") {
  on_every_team([](TeamKind team) {
    constexpr uint64_t kSize = 1000;
    Rig rig(team, {.sessions_max = kSize});
    Channel& channel = rig.connect();
    for (uint64_t first = 0; first < 20 * kSize; first += kSize) {
      for (uint64_t id = first; id < first + kSize; ++id) Rig::open(channel, id, "counter", {{"total", id}});
      for (uint64_t id = first; id < first + kSize; ++id) Rig::send(channel, id, "finish");
      for (const Decision& decision : rig.drain(channel)) {
        REQUIRE(decision.status == AGENTGPU_APPLIED);
        REQUIRE(decision.values[0] == static_cast<int64_t>(decision.session.low));
      }
    }
    CHECK(rig.total(shm::kEvicted) == 19 * kSize);
    CHECK(rig.total(shm::kSessions) == kSize);
  });
}

TEST_CASE("thousands of timers each fire once, at their time") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& channel = rig.connect();
    const auto due_ms = [](uint64_t id) { return static_cast<int64_t>(id % 3 == 0 ? 7 : id * id % 41 + 1); };
    for (uint64_t id = 0; id < 4000; ++id) Rig::open(channel, id, "counter", {{"ring_ms", due_ms(id)}});
    rig.drain(channel);
    std::map<uint64_t, int> fired;
    while (rig.advance(100)) {
      for (const Decision& decision : rig.drain(channel)) {
        REQUIRE(due_ms(decision.session.low) == rig.now_ms());
        REQUIRE(++fired[decision.session.low] == 1);
      }
    }
    CHECK(fired.size() == 4000);
  });
}

// Opens so many tickers that their notices overflow the owner's ring within `kTicks`.
constexpr uint64_t kTickers = 2000;
constexpr int64_t kTicks = 8;
void open_tickers(Rig& rig, Channel& owner, int64_t last) {
  for (uint64_t id = 0; id < kTickers; ++id) Rig::open(owner, id, "ticker", {{"last", last}});
  rig.drain(owner);
}

TEST_CASE("a slow owner holds up no timer, and hears the latest step of each session, in order") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& owner = rig.connect();
    open_tickers(rig, owner, 1000);
    rig.pass(kTicks);
    CHECK(rig.counters().totals[AGENTGPU_TIMER] == kTickers * kTicks);
    CHECK(rig.total(shm::kPostponed) > 0);

    for (uint64_t id = 0; id < kTickers; ++id) Rig::send(owner, id, "poke");
    std::map<uint64_t, int64_t> heard;
    uint64_t answers = 0;
    for (const Decision& decision : rig.drain(owner)) {
      int64_t& ticks = heard[decision.session.low];
      if ((decision.flags & AGENTGPU_NOTICE) == 0) {
        REQUIRE(ticks == kTicks);
        ++answers;
      } else {
        REQUIRE(decision.flags == (AGENTGPU_NOTICE | AGENTGPU_CALL));
        REQUIRE(decision.values[0] > std::exchange(ticks, decision.values[0]));
      }
    }
    CHECK(answers == kTickers);
  });
}

TEST_CASE("a result is not forgotten while its owner is still to hear it") {
  on_every_team([](TeamKind team) {
    Rig rig(team, {.sessions_max = kTickers, .retention_ms = 10});
    Channel& owner = rig.connect();
    open_tickers(rig, owner, kTicks);
    rig.pass(1000);
    CHECK(rig.total(shm::kSessions) == kTickers);
    const auto is_result = [](const Decision& decision) { return (decision.flags & AGENTGPU_RESULT) != 0; };
    CHECK(std::ranges::count_if(rig.drain(owner), is_result) == kTickers);
    rig.pass(10);
    CHECK(rig.total(shm::kSessions) == 0);
  });
}

TEST_CASE("what a departed owner never heard goes to whoever resumes, or is forgotten in time") {
  on_every_team([](TeamKind team) {
    Rig rig(team, {.sessions_max = kTickers, .retention_ms = 10});
    Channel& owner = rig.connect();
    Channel& heir = rig.connect();
    open_tickers(rig, owner, kTicks);
    rig.pass(kTicks - 1);
    Rig::submit(heir, resume({0, 0}));
    const Heard resumed = rig.only(heir);
    CHECK(resumed.values[0] == kTicks - 1);
    CHECK((resumed.flags & (AGENTGPU_CALL | AGENTGPU_REDELIVERED)) == AGENTGPU_CALL);
    Rig::submit(heir, close({1, 0}));
    CHECK(rig.only(heir).status == AGENTGPU_APPLIED);

    rig.pass(1);
    CHECK(rig.only(heir).values[0] == kTicks);
    rig.disconnect(owner);
    rig.run();
    rig.pass(10);
    CHECK(rig.total(shm::kSessions) == 0);
  });
}

TEST_CASE("an owner that asked hears once that another client closed its session") {
  on_every_team([](TeamKind team) {
    Rig rig(team, {.sessions_max = 100, .shards = 3});
    Channel& owner = rig.connect();
    Channel& other = rig.connect();
    for (uint32_t id = 1; id <= 12; ++id) {
      const Session session = client::hash_key(std::to_string(id));
      const uint64_t run = rig.ask(owner, telling_close(open(session, 0), id), "counter").run;
      CHECK(rig.ask(other, close(session)).flags == 0);
      CHECK(rig.ask(other, close(session)).status == AGENTGPU_REFUSED);
      const Heard notice = rig.only(owner);
      CHECK((notice.flags == AGENTGPU_NOTICE && notice.status == AGENTGPU_APPLIED && notice.state == 0));
      CHECK((notice.session.low == session.low && notice.session.high == session.high));
      CHECK((notice.run == run && notice.tag == id));
    }
    CHECK(rig.total(shm::kNotices) == 12);
  });
}

TEST_CASE("the open or resume that made the owner says whether it hears of a close") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& owner = rig.connect();
    Channel& other = rig.connect();
    for (const uint64_t id : {1, 2}) rig.ask(owner, open(Session{id, 0}, 0), "counter");
    for (const uint64_t id : {3, 4, 5}) rig.ask(owner, telling_close(open(Session{id, 0}, 0)), "counter");
    CHECK(rig.ask(owner, telling_close(open(Session{1, 0}, 0)), "counter").status == AGENTGPU_DUPLICATE);
    rig.ask(owner, telling_close(resume({2, 0}), 22));
    rig.ask(owner, resume({3, 0}));
    CHECK(rig.ask(owner, close({4, 0})).flags == 0);
    Channel& heir = rig.connect();
    rig.ask(heir, telling_close(resume({5, 0})));
    rig.disconnect(heir);

    for (const uint64_t id : {1, 2, 3, 5}) CHECK(rig.ask(other, close({id, 0})).status == AGENTGPU_APPLIED);
    CHECK(rig.only(owner).tag == 22);
    CHECK(rig.total(shm::kNotices) == 1);
  });
}

TEST_CASE("a close does not wait for an owner whose ring is full, and that owner hears that it missed some") {
  on_every_team([](TeamKind team) {
    Rig rig(team, {.sessions_max = 20'000});
    Channel& owner = rig.connect();
    Channel& other = rig.connect();
    constexpr uint64_t kSessions = limits::kDecisionSlots + 100;
    for (int time = 0; time < 2; ++time) {
      for (uint64_t id = 0; id < kSessions; ++id) {
        REQUIRE(Rig::submit(owner, telling_close(open(Session{id, 0}, 0)), "counter"));
        if (id % 1000 == 0) rig.drain(owner);
      }
      rig.drain(owner);
      size_t closed = 0;
      for (uint64_t id = 0; id < kSessions; ++id) {
        REQUIRE(Rig::submit(other, close({id, 0})));
        if (id % 1000 == 0) closed += rig.drain(other).size();
      }
      CHECK(closed + rig.drain(other).size() == kSessions);
      CHECK(rig.total(shm::kSessions) == 0);
      const auto notices = rig.drain(owner);
      const auto overflows = [](const auto& notice) { return (notice.flags & AGENTGPU_OVERFLOW) != 0; };
      REQUIRE(notices.size() == limits::kDecisionSlots);
      CHECK(std::ranges::count_if(notices, overflows) == 1);
    }
  });
}

TEST_CASE("inputs of one route run as one cohort") {
  Rig rig(TeamKind::kCpu);
  Channel& channel = rig.connect();
  for (uint64_t id = 0; id < 60; ++id) Rig::open(channel, id, "counter");
  rig.drain(channel);
  for (uint64_t id = 0; id < 60; ++id) Rig::send(channel, id, id % 3 == 0 ? "finish" : "add");
  rig.drain(channel);
  std::map<uint64_t, uint64_t> cohorts_by_steps;
  for (const shm::RouteCounters& route : rig.counters().routes) {
    if (route.steps > 0) cohorts_by_steps[route.steps] = route.cohorts;
  }
  CHECK(cohorts_by_steps.size() == 3);
  // Two keys may by chance take turns, which splits a cohort once.
  for (const uint64_t steps : {60, 40, 20}) CHECK(cohorts_by_steps.at(steps) <= 2);
}

TEST_CASE("a timeout from delivery waits for an owner, and starts anew with each one") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(kPatient);
    Channel& opener = rig.connect();
    rig.ask(opener, open(Session{1, 0}, 0), "patient");
    rig.disconnect(opener);
    for (const bool is_first : {true, false}) {
      rig.pass(1000);
      Channel& heir = rig.connect();
      CHECK(rig.ask(heir, inspect({1, 0})).inspection->timeout_in_ms == -1);
      CHECK(rig.ask(heir, resume({1, 0})).has(AGENTGPU_REDELIVERED) == !is_first);
      rig.pass(99);
      CHECK(rig.ask(heir, inspect({1, 0})).inspection->timeout_in_ms == 1);
      rig.disconnect(heir);
    }
    Channel& last = rig.connect();
    rig.ask(last, resume({1, 0}));
    rig.pass(500);
    CHECK(value_of(rig.only(last), last.find_name("at_ms")) == rig.now_ms() - 400);
  });
}

TEST_CASE("a timeout from delivery needs no owner once all is answered, and a deadline never does") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(kPatient);
    Channel& owner = rig.connect();
    rig.ask(owner, open(Session{1, 0}, 0), "patient");
    rig.ask(owner, open(Session{2, 0}, 0), "patient", {{"wait_ms", 50}, {"ring_ms", 300}});
    rig.pass(5);
    const Heard call = rig.only(owner);
    rig.disconnect(owner);
    rig.pass(195);
    Channel& other = rig.connect();
    for (const uint32_t index : {0, 1}) rig.ask(other, answer(call, 0, {}, index), "done");
    rig.pass(100);
    CHECK(value_of(rig.ask(other, inspect({1, 0})), other.find_name("at_ms")) == 300);
    CHECK(state_of(other, rig.ask(other, inspect({2, 0}))) == "rung");
  });
}

// The first of the postponed calls go out in the very round that takes up their timers.
TEST_CASE("a timeout from delivery does not run while the owner's ring has no room for the call") {
  constexpr uint64_t kFillers = limits::kDecisionSlots - 40;
  constexpr uint64_t kTimed = 200;
  on_every_team([&](TeamKind team) {
    Rig rig(team);
    rig.load(kPatient);
    Channel& owner = rig.connect();
    for (uint64_t id = 0; id < kTimed + kFillers; ++id) {
      const bool is_timed = id < kTimed;
      Rig::open(owner, id, "patient",
                {{"wait_ms", is_timed ? 5 : 1}, {"patience_ms", is_timed ? 100 : 9999}});
      if (id % 1000 == 0) rig.drain(owner);
    }
    rig.drain(owner);
    rig.pass(104);
    std::map<uint64_t, int64_t> due_ms;
    for (Decision call{}; owner.poll({&call, 1}) > 0;) due_ms[call.session.low] = 105;
    REQUIRE((due_ms.size() > kFillers && due_ms.size() < kFillers + kTimed));

    uint64_t timeouts = 0;
    for (const int64_t ms : {1, 100}) {
      rig.pass(ms);
      for (const Heard& heard : rig.drain(owner)) {
        if (heard.has(AGENTGPU_CALL)) {
          due_ms[heard.session.low] = rig.now_ms() + 100;
        } else {
          REQUIRE(value_of(heard, owner.find_name("at_ms")) == due_ms[heard.session.low]);
          ++timeouts;
        }
      }
    }
    CHECK(timeouts == kTimed);
  });
}

TEST_CASE("a device's clock follows the host's through drift, late readings and a stuck host") {
  for (const int64_t ppm : {-100, 100}) {
    device::FollowingClock clock{};
    std::mt19937_64 random(1);
    int64_t host_ns = 0;
    int64_t before_ns = 0;
    for (int64_t true_ns = 1'000'000; true_ns < 20'000'000'000; true_ns += 10'000) {
      const bool is_stuck = true_ns > 5'000'000'000 && true_ns < 5'100'000'000;
      if (host_ns == 0 || (!is_stuck && random() % 3 == 0))
        host_ns = true_ns - static_cast<int64_t>(random() % 5000);
      const int64_t now_ns = clock.now_ns(true_ns + true_ns / 1'000'000 * ppm + (int64_t{1} << 60), host_ns);
      if (now_ns < std::exchange(before_ns, now_ns) || std::abs(now_ns - true_ns) > 25'000) {
        FAIL("at ", true_ns, " the clock says ", now_ns);
      }
    }
    CHECK(before_ns > 19'000'000'000);
  }
}

TEST_CASE("of clients that resume a session only if it is ownerless, one gets it") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    Channel& first = rig.connect();
    const std::array rivals{&rig.connect(), &rig.connect()};
    rig.open(first, 1, "counter");
    rig.only(first);
    const Input claim = resume_if_ownerless({1, 0});
    CHECK(rig.ask(first, claim).status == AGENTGPU_APPLIED);
    CHECK(rig.ask(*rivals[0], claim).status == AGENTGPU_IGNORED);
    rig.disconnect(first);
    for (Channel* rival : rivals) Rig::submit(*rival, claim);
    const std::array heard{rig.only(*rivals[0]), rig.only(*rivals[1])};
    CHECK(std::ranges::count(heard, AGENTGPU_IGNORED, &Decision::status) == 1);
    CHECK(heard[0].has(AGENTGPU_CALL) != heard[1].has(AGENTGPU_CALL));
  });
}

}  // namespace
}  // namespace agentgpu::test

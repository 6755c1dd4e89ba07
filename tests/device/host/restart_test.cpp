// Restarts on a real state folder, with virtual clocks.
#include <map>

#include "tests/device/restart_fixture.hpp"

namespace agentgpu::test {
namespace {

// Runs a test with each kind of timer due at 1,000 ms, from the time 400 ms.
template <typename Test>
void with_a_timer(Test test) {
  for (const std::string_view program : {"approval", "counter"}) {
    CAPTURE(program);
    on_every_team([&](TeamKind team) {
      Lives lives(team, {kApproval, kCounter});
      Channel& owner = lives.connect();
      if (program == "approval") Lives::open(owner, 1, "approval");
      if (program == "counter") Lives::open(owner, 1, "counter", {{"ring_ms", 1000}});
      lives.only(owner);
      lives.jump_to(400);
      lives.run();
      test(lives, owner);
      lives.restart_at(10'000);
      CHECK(lives.drain(owner).empty());
    });
  }
}

TEST_CASE("a 1,000 ms timer, down from 400 to 700 ms, fires once and on time") {
  with_a_timer([](Lives& lives, Channel& owner) {
    lives.restart_at(700);
    CHECK(lives.only_at(1000, owner).status == AGENTGPU_TIMER);
  });
}

TEST_CASE("a 1,000 ms timer, down from 400 to 5,000 ms, fires once and at once, and knows its real age") {
  with_a_timer([](Lives& lives, Channel& owner) {
    lives.restart_at(5000);
    CHECK(lives.only(owner).status == AGENTGPU_TIMER);
    CHECK(lives.ask(owner, inspect({1, 0})).inspection->age_ms == 5000);
  });
}

TEST_CASE("a timer keeps its time through many restarts, and is heard once if it fired just before one") {
  with_a_timer([](Lives& lives, Channel& owner) {
    for (int64_t ms = 500; ms < 1000; ms += 100) lives.restart_at(ms);
    lives.jump_to(999);
    CHECK(lives.drain(owner).empty());
    lives.jump_to(1000);
    lives.run();
    lives.restart_at(1001);
    CHECK(lives.only(owner).status == AGENTGPU_TIMER);
  });
}

TEST_CASE("a timer keeps its time through a crash just after an idle journal has begun a new file") {
  Lives lives(TeamKind::kCpu, {kApproval}, {.slack_bytes = 0});
  Channel& owner = lives.connect();
  Lives::open(owner, 1, "approval");
  lives.only(owner);
  // Each client adds to the file, and logs no round.
  for (int i = 0; i < 40; ++i) lives.connect();
  REQUIRE(lives.disk().list().size() == 1);
  lives.jump_to(700);
  struct Killer : device::RoundObserver {
    explicit Killer(journal::Disk& watched) : disk(watched) {}
    void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override {
      if (disk.list().size() == 2) throw std::runtime_error("killed");
    }
    journal::Disk& disk;
  } killer(lives.disk());
  REQUIRE_THROWS_WITH(lives.run(killer), "killed");

  lives.restart_at(700);
  CHECK(lives.only_at(1000, owner).status == AGENTGPU_TIMER);
}

TEST_CASE("a date that went back during a restart neither fires a timer nor puts it off") {
  with_a_timer([](Lives& lives, Channel& owner) {
    lives.ask(owner, resume({1, 0}));
    Lives::open(owner, 2, "counter");  // So that the journal knows the time 400 ms.
    lives.only(owner);
    lives.restart_at(-3'600'000);
    CHECK(lives.only_at(-3'600'000 + 600, owner).status == AGENTGPU_TIMER);
  });
}

TEST_CASE("a timeout from delivery keeps its length through a restart, and a report its values") {
  constexpr int64_t kWide = int64_t{1} << 40;
  on_every_team([&](TeamKind team) {
    Lives lives(team, {kPatient});
    Channel& owner = lives.connect();
    lives.ask(owner, open(Session{1, 0}, 0), "patient", {{"patience_ms", 700}});
    lives.ask(owner, answer(lives.only_at(5, owner), 0, {}, 1), "done");
    lives.restart_at(400);
    CHECK(lives.ask(owner, inspect({1, 0})).inspection->timeout_in_ms == 305);
    CHECK(lives.ask(owner, resume({1, 0})).open_indexes[0] == 1);
    lives.restart_at(800);
    CHECK(lives.only_at(1100, owner).has(AGENTGPU_REPORT));

    lives.jump_to(1200);
    CHECK(lives.ask(owner, event({1, 0}, 0), "nudge", {{"by", kWide}}).values[0] == kWide);
    lives.restart_at(2000);
    CHECK(lives.ask(owner, event({1, 0}, 0), "nudge").value_count == 0);
    for (const Input& input : {resume({1, 0}), inspect({1, 0})}) {
      const Heard heard = lives.ask(owner, input);
      CHECK(heard.flags == AGENTGPU_REPORT);
      CHECK((heard.value_count == 2 && heard.values[0] == kWide && heard.values[1] == 1200));
    }
  });
}

TEST_CASE("an owner hears of a close once, with restarts before and after it") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {kCounter});
    Channel& owner = lives.connect();
    Channel& other = lives.connect();
    const uint64_t run = lives.ask(owner, telling_close(open(Session{1, 0}, 0), 11), "counter").run;
    lives.ask(owner, telling_close(open(Session{2, 0}, 0)), "counter");
    lives.ask(owner, resume({2, 0}));
    lives.restart_at(1);
    for (const uint64_t id : {1, 2}) CHECK(lives.ask(other, close({id, 0})).status == AGENTGPU_APPLIED);
    lives.restart_at(2);
    const Heard notice = lives.only(owner);
    CHECK((notice.flags == AGENTGPU_NOTICE && notice.state == 0 && notice.run == run && notice.tag == 11));
    lives.restart_at(3);
    CHECK(lives.drain(owner).empty());
  });
}

// What each session's approval and timeout came to, from their decisions.
std::map<uint64_t, std::string> winners_of(const std::vector<Heard>& heard, Channel& channel) {
  std::map<uint64_t, std::string> winners;
  for (const Heard& one : heard) {
    if (one.status == AGENTGPU_STALE) {
      REQUIRE(winners.at(one.session.low) == "expired");
    } else {
      REQUIRE(state_of(channel, one) == (one.status == AGENTGPU_TIMER ? "expired" : "approved"));
      REQUIRE(winners.emplace(one.session.low, state_of(channel, one)).second);
    }
  }
  return winners;
}

void check_only_winners_count(Lives& lives, Channel& channel,
                              const std::map<uint64_t, std::string>& winners) {
  for (const auto& [id, winner] : winners) Lives::submit(channel, inspect({id, 0}));
  size_t count = 0;
  for (Decision decision{}; count < winners.size(); ++count) {
    if (channel.poll({&decision, 1}) == 0) {
      lives.run();
      REQUIRE(channel.poll({&decision, 1}) == 1);
    }
    REQUIRE(decision.inspection != nullptr);
    const std::string& winner = winners.at(decision.session.low);
    REQUIRE(state_of(channel, decision) == winner);
    REQUIRE(decision.inspection->vars[0].value == (winner == "approved" ? 1 : 0));
    REQUIRE(decision.inspection->vars[1].value == (winner == "expired" ? 1 : 0));
  }
  CHECK(lives.drain(channel).empty());
}

// More timers are due than a round takes, and the approvals come in the opposite order: so within one
// instant some meet their timeout in a round, some come before it, and some after.
TEST_CASE("of an approval and its timeout in one round, one wins, and a restart agrees") {
  enum class Restart { kAfterReading, kBeforeReading, kBeforeRunning };
  for (const Restart restart : {Restart::kAfterReading, Restart::kBeforeReading, Restart::kBeforeRunning}) {
    CAPTURE(static_cast<int>(restart));
    on_every_team([&](TeamKind team) {
      constexpr uint64_t kSessions = 700;
      Lives lives(team, {kApproval});
      Channel& owner = lives.connect();
      for (uint64_t id = 0; id < kSessions; ++id) Lives::open(owner, id, "approval");
      std::vector<Heard> calls = lives.drain(owner);
      std::ranges::reverse(calls);
      Lives::submit(owner, answer(calls.back(), 0), "approve");
      calls.pop_back();
      lives.jump_to(999);
      lives.run();
      for (const Heard& call : calls) Lives::submit(owner, answer(call, 0), "approve");
      lives.jump_to(1000);
      if (restart != Restart::kBeforeRunning) lives.run();
      if (restart != Restart::kAfterReading) lives.restart_at(1000);

      const std::vector<Heard> heard = lives.drain(owner);
      const auto winners = winners_of(heard, owner);
      const size_t timeouts = std::ranges::count(heard, AGENTGPU_TIMER, &Heard::status);
      CHECK(winners.size() == kSessions);
      CHECK(heard.size() == kSessions + timeouts);
      CHECK((timeouts > 0 && timeouts < kSessions));
      lives.restart_at(5000);
      check_only_winners_count(lives, owner, winners);
    });
  }
}

void check_one_answer_counts(TeamKind team, int64_t copies, bool restarts) {
  Lives lives(team, {"name = 'p'\nstart = 's'\nvars = { n = 0, sum = 0 }\nevents = { done = ['value'] }\n"
                     "states.t = {}\n[states.s]\ncall = 'c'\ncount = 'n'\n"
                     "rules = [{ on = 'done', set = { sum = 'sum + event.value' } },"
                     "         { when = 'pending == 0', goto = 't' }]"});
  Channel& opener = lives.connect();
  const Heard call = lives.ask(opener, open(Session{1, 0}, 0), "p", {{"n", copies}});
  const std::array rivals{&lives.connect(), &lives.connect()};
  for (Channel* rival : rivals) {
    const Heard resumed = lives.ask(*rival, resume({1, 0}));
    CHECK(resumed.call == call.call);
    CHECK(resumed.has(AGENTGPU_REDELIVERED));
  }
  Lives::finish_job(*rivals[0], call, 10);
  Lives::finish_job(*rivals[1], call, 11);
  lives.run();
  if (restarts) lives.restart_at(10);

  std::map<uint8_t, int64_t> value_by_status;
  for (const size_t i : {0, 1}) {
    for (const Heard& one : lives.drain(*rivals.at(i))) {
      if (!one.has(AGENTGPU_NOTICE)) CHECK(value_by_status.emplace(one.status, 10 + i).second);
    }
  }
  CHECK(value_by_status.contains(copies == 1 ? AGENTGPU_STALE : AGENTGPU_DUPLICATE));
  CHECK(lives.ask(opener, inspect({1, 0})).inspection->vars[1].value == value_by_status.at(AGENTGPU_APPLIED));
}

TEST_CASE("when two clients resume a session and both answer, one counts and the other is told") {
  for (const int64_t copies : {1, 2}) {
    for (const bool restarts : {false, true}) {
      on_every_team([&](TeamKind team) { check_one_answer_counts(team, copies, restarts); });
    }
  }
}

TEST_CASE("100 sessions finish under version 1 after version 2 and a restart, and new ones use version 2") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {errand(1)});
    Channel& owner = lives.connect();
    for (uint64_t id = 0; id < 100; ++id) Lives::open(owner, id, "errand", {{"number", id}});
    lives.drain(owner);
    CHECK(lives.load(errand(2)).version == 2);
    lives.restart_at(1000);

    for (uint64_t id = 100; id < 110; ++id) Lives::open(owner, id, "errand", {{"number", id}});
    lives.drain(owner);
    for (uint64_t id = 0; id < 110; ++id) Lives::send(owner, id, "finish");
    const std::vector<Heard> results = lives.drain(owner);
    CHECK(results.size() == 110);
    for (const Heard& result : results) {
      REQUIRE(result.values[0] == (result.session.low < 100 ? 1 : 2));
      REQUIRE(result.values[1] == static_cast<int64_t>(result.session.low));
    }
    CHECK_FALSE(lives.load(errand(2)).is_new);
    CHECK(lives.load(errand(1)).version == 3);
  });
}

TEST_CASE("a worker keeps its call and its capacity through 600 s and several restarts") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {kJobs});
    Channel& owner = lives.connect();
    Channel& slow = lives.connect();
    Lives::serve(slow, "pool", 1);
    Lives::open_key(owner, "first", "jobs", {{"limit_ms", 900'000}});
    const std::vector<Heard> held = lives.jobs_of(slow);
    REQUIRE(held.size() == 1);
    Channel& other = lives.connect();
    Lives::serve(other, "pool", 1);
    for (int64_t ms = 200'000; ms <= 600'000; ms += 200'000) {
      lives.restart_at(ms);
      CHECK(lives.jobs_of(other).empty());
    }
    Lives::open_key(owner, "second", "jobs", {{"copies", 3}});
    CHECK(lives.jobs_of(other).size() == 1);
    CHECK(lives.jobs_of(slow).empty());

    lives.restart_at(600'000);
    Lives::finish_job(slow, held[0]);
    const std::vector<Heard> next = lives.jobs_of(slow);
    REQUIRE(next.size() == 1);
    CHECK(next[0].key_text == "second");
    CHECK_FALSE(next[0].has(AGENTGPU_REDELIVERED));
    CHECK(state_of(owner, lives.drain(owner).back()) == "resting");
  });
}

}  // namespace
}  // namespace agentgpu::test

// The real scheduler against the solver's bounds, and that replay and calibrate notice what is wrong.
#include <doctest/doctest.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <random>

#include "ctl/calibrate/step_search.hpp"
#include "ctl/calibrate/timing.hpp"
#include "ctl/plan/bounds.hpp"
#include "ctl/replay/player.hpp"
#include "program/compile.hpp"
#include "program/presets.hpp"

namespace agentgpu::ctl {
namespace {

using Kind = shm::Policy::Kind;

// A virtual harness on which decisions and the ledger can be tampered with.
class TamperedHarness final : public harness::Harness {
 public:
  explicit TamperedHarness(const harness::Setup& setup) : real_(harness::make_virtual(setup)) {}

  // Gives what the client sees in place of each decision.
  std::function<std::vector<Decision>(Decision)> alter_decision = [](Decision one) {
    return std::vector{one};
  };
  std::function<void(shm::Ledger::Entries&)> alter_ledger = [](shm::Ledger::Entries&) {};

  std::span<Decision> poll(uint32_t client, std::span<Decision> buffer) override {
    for (const Decision& real : real_->poll(client, buffer))
      std::ranges::copy(alter_decision(real), std::back_inserter(unread_));
    size_t count = 0;
    for (; count < buffer.size() && !unread_.empty(); unread_.pop_front()) buffer[count++] = unread_.front();
    return buffer.first(count);
  }
  shm::Ledger::Entries ledger() override {
    shm::Ledger::Entries entries = real_->ledger();
    alter_ledger(entries);
    return entries;
  }

  bool is_virtual() const override { return true; }
  std::string engine() const override { return "tampered"; }
  std::string engine_reason() const override { return ""; }
  Name name(const std::string& text) override { return real_->name(text); }
  size_t submit(uint32_t client, std::span<const Input> inputs) override {
    return real_->submit(client, inputs);
  }
  int64_t now_ns() const override { return real_->now_ns(); }
  void wait(int64_t until_ns) override { real_->wait(until_ns); }
  int64_t cpu_ns() const override { return 0; }
  void stop() override {}

 private:
  std::unique_ptr<harness::Harness> real_;
  std::deque<Decision> unread_;
};

// Its times are few, so that many events tie, or lie exactly a deadline apart.
plan::Load random_load(std::mt19937& random, bool shares_sessions) {
  const auto below = [&](uint32_t bound) { return static_cast<uint32_t>(random() % bound); };
  plan::Load load;
  load.routes.resize(1 + below(3));
  const uint32_t events = 1 + below(60);
  const uint32_t instants = 1 + below(40);
  load.sessions = shares_sessions ? 1 + below(events) : events;
  for (uint32_t i = 0; i < events; ++i) {
    load.events.push_back({1000 + below(instants), below(static_cast<uint32_t>(load.routes.size())),
                           shares_sessions ? below(load.sessions) : i});
  }
  std::ranges::stable_sort(load.events, {}, &plan::Event::time_ns);
  return load;
}

replay::Outcome replayed(const plan::Load& load, const shm::Policy& policy, uint32_t clients = 1) {
  const replay::Script script = replay::write_script(load);
  const harness::Setup setup{"replay", script.program, load.sessions, clients, policy};
  return replay::play(*harness::make_virtual(setup), setup, load, script);
}

TEST_CASE("no policy achieves more than the best schedule, or is late") {
  uint32_t beat_windows = 0;
  for (uint32_t seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const bool shares_sessions = seed % 2 == 0;
    const plan::Load load = random_load(random, shares_sessions);
    const auto min_batch = static_cast<uint32_t>(1 + random() % 6);
    const auto max_batch = seed % 3 == 0 ? min_batch + static_cast<uint32_t>(random() % 4) : limits::kCohort;
    const auto deadline_ns = static_cast<int64_t>(random() % 9);
    const plan::Bounds bounds = plan::solve(load, min_batch, deadline_ns);

    for (const Kind kind : {Kind::kEager, Kind::kWindow, Kind::kCohort}) {
      CAPTURE(kind);
      const auto ledger = replayed(load, {kind, min_batch, max_batch, deadline_ns}, 1 + seed % 4).ledger;
      REQUIRE(ledger[shm::kInCohort] <= bounds.exact);
      REQUIRE(ledger[shm::kLate] == 0);
      if (kind == Kind::kWindow && !shares_sessions && max_batch == limits::kCohort && deadline_ns > 0)
        REQUIRE(ledger[shm::kInCohort] == bounds.fixed);
      beat_windows += kind == Kind::kCohort && ledger[shm::kInCohort] > bounds.fixed ? 1 : 0;
    }
  }
  CHECK(beat_windows > 30);
}

TEST_CASE("replay fails on a decision or a ledger that is wrong") {
  const plan::Load load{{{0, 0, 0}, {5, 1, 0}, {9, 0, 0}}, {"a", "b"}, 1};
  const replay::Script script = replay::write_script(load);
  const harness::Setup setup{"replay", script.program, 1, 1, {Kind::kCohort, 2, 2, 1}};
  TamperedHarness harness(setup);
  const auto on_event = [&](uint32_t number,
                            const std::function<std::vector<Decision>(Decision)>& alter_decision) {
    harness.alter_decision = [=](Decision one) {
      return one.values[0] == number ? alter_decision(one) : std::vector{one};
    };
  };
  const auto alter = [&](const std::function<void(Decision&)>& change) {
    on_event(2, [=](Decision one) {
      change(one);
      return std::vector{one};
    });
  };
  const auto move_entry = [&](shm::LedgerEntry to) {
    harness.alter_ledger = [to](shm::Ledger::Entries& entries) { --entries[shm::kFallback], ++entries[to]; };
  };

  const char* cause = "step 2 is wrong";
  SUBCASE("digest") {
    alter([](Decision& one) { ++one.values[1]; });
  }
  SUBCASE("status") {
    alter([](Decision& one) { one.status = AGENTGPU_IGNORED; });
  }
  SUBCASE("session") {
    alter([](Decision& one) { ++one.session.low; });
  }
  SUBCASE("stray") {
    alter([](Decision& one) { one.tag = 9; });
    cause = "answers nothing";
  }
  SUBCASE("twice") {
    on_event(3, [](Decision one) { return std::vector{one, one}; });
    cause = "event 3 was answered twice";
  }
  SUBCASE("out of order") {
    on_event(2, [](Decision) { return std::vector<Decision>{}; });
    cause = "event 3 was answered before an earlier one";
  }
  SUBCASE("lost") {
    on_event(3, [](Decision) { return std::vector<Decision>{}; });
    cause = "event 3 was never answered";
  }
  SUBCASE("still waiting") {
    move_entry(shm::kWaiting);
    cause = "does not add up";
  }
  SUBCASE("a cohort that never was") {
    move_entry(shm::kInCohort);
    cause = "1 events in cohorts and 0 late, but the clients saw 0 and 0";
  }
  CHECK_THROWS_WITH(replay::play(harness, setup, load, script), doctest::Contains(cause));
}

TEST_CASE("calibrate fails on an engine that decides otherwise") {
  const harness::Setup setup{"budget", std::string(program::preset("budget").value()), limits::kCohort};
  const program::Program program = program::compile(setup.program, setup.file);
  const std::vector<calibrate::Path> paths = calibrate::find_paths(setup, program);
  TamperedHarness harness(setup);
  calibrate::Timing timing(harness, program, paths);
  timing.repeat();
  CHECK(timing.compared() == paths.size() * 2040);

  harness.alter_decision = [](Decision one) {
    one.values[1] += one.tag == 100 ? 1 : 0;
    return std::vector{one};
  };
  CHECK_THROWS_WITH(timing.repeat(), doctest::Contains("in a cohort of 128 at idle/"));
}

TEST_CASE("K is the smallest size from which the GPU wins at every larger one") {
  const calibrate::Times cpu{10, 20, 30, 40, 50, 60, 70, 80};
  CHECK(calibrate::measured_min_batch(cpu, {9, 9, 9, 9, 9, 9, 9, 9}) == 8);
  CHECK(calibrate::measured_min_batch(cpu, {40, 40, 40, 40, 40, 40, 40, 40}) == 128);
  CHECK(calibrate::measured_min_batch(cpu, {9, 9, 9, 9, 9, 9, 71, 9}) == 1024);
  CHECK_FALSE(calibrate::measured_min_batch(cpu, {9, 9, 9, 9, 9, 9, 9, 80}).has_value());
}

}  // namespace
}  // namespace agentgpu::ctl

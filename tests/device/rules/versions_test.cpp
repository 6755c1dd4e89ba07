// Unloading programs, and freeing the versions that nothing needs.
#include <map>

#include "core/durable/history.hpp"
#include "core/durable/state_tools.hpp"
#include "tests/device/restart_fixture.hpp"
#include "tests/oracle/rng.hpp"

namespace agentgpu::test {
namespace {

// Versions differ in their number of states, in their rules and in their names.
std::string varied(int version) {
  std::string text = fmt::format(R"(
name = "varied"
start = "waiting_{0}"
vars = {{ sum = 0 }}
events = {{ finish = [] }}
states.waiting_{0} = {{ call = "wait", queue = "q{1}", rules = [{{ on = "finish", set.sum = {0}, goto = "done" }}] }}
states.done = {{ final = true, args = {{ version = "sum" }} }}
)",
                                 version, version % 3);
  for (int i = 0; i < version * 7 % 5; ++i) text += fmt::format("states.spare_{} = {{}}\n", i);
  return text;
}

TEST_CASE("a version is freed once it is not current, has no session, and all that names it has been read") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {errand(1)});
    Channel& owner = lives.connect();
    Lives::open(owner, 1, "errand");
    lives.only(owner);
    lives.load(errand(2));
    CHECK(lives.runtime().free_unused() == 0);

    Lives::send(owner, 1, "finish");
    Lives::submit(owner, close({1, 0}));
    lives.run();
    CHECK(lives.runtime().free_unused() == 0);
    lives.restart_at(10);
    CHECK(lives.runtime().free_unused() == 0);
    lives.load(kTicker);
    CHECK(state_of(owner, lives.drain(owner).at(0)) == "done");
    CHECK(lives.runtime().free_unused() == 1);

    // Its places go to another, whose route starts from nothing.
    CHECK(lives.load(errand(3)).index == 0);
    CHECK(lives.runtime().library().tables().versions[0].first_state == 0);
    lives.restart_at(20);
    Lives::open(owner, 1, "errand");
    Lives::send(owner, 1, "finish");
    CHECK(lives.drain(owner).at(1).values[0] == 3);
  });
}

TEST_CASE("an unloaded program opens nothing, also after a restart, and its numbers go on") {
  Lives lives(TeamKind::kCpu, {errand(1), errand(2)});
  Channel& owner = lives.connect();
  Lives::open(owner, 1, "errand");
  lives.only(owner);
  lives.unload("errand");
  for (const int64_t ms : {10, 20}) {
    Lives::open(owner, 2, "errand");
    CHECK(lives.only(owner).reason == AGENTGPU_REASON_UNKNOWN_PROGRAM);
    lives.restart_at(ms);
  }
  CHECK(lives.ask(owner, event({1, 0}, 0), "finish").values[0] == 2);
  lives.ask(owner, close({1, 0}));
  CHECK(lives.runtime().free_unused() == 2);
  CHECK(lives.runtime().library().tables().states.empty());
  lives.restart_at(30);
  CHECK(lives.load(errand(2)).version == 3);
}

TEST_CASE("a history knows that a session was evicted in the round that ended it") {
  Lives lives(TeamKind::kCpu, {errand(1)});
  Channel& owner = lives.connect();
  for (uint64_t id = 1; id <= Lives::kSessions; ++id) Lives::open(owner, id, "errand");
  lives.drain(owner);
  Lives::send(owner, 1, "finish");
  Lives::open(owner, Lives::kSessions + 1, "errand");
  CHECK(lives.drain(owner).back().status == AGENTGPU_APPLIED);

  journal::Reader reader(lives.disk());
  const core::History history = core::read_history(reader, {1, 0}, 100);
  CHECK(history.live_in.empty());
  CHECK(history.steps.back().cause == shm::Cause::kNone);
}

TEST_CASE(
    "through many loads, frees, compactions and restarts each session keeps its version, and each name its "
    "number") {
  Lives lives(TeamKind::kCpu, {kCounter}, {.slack_bytes = 4 << 10});
  Channel& owner = lives.connect();
  oracle::Rng rng(3);
  std::map<uint64_t, int> version_of;
  std::map<std::string, Name> numbers;
  size_t freed = 0;
  for (int version = 1; version <= 120; ++version) {
    REQUIRE(lives.load(varied(version)).version == version);
    const std::string state = fmt::format("waiting_{}", version);
    numbers[state] = owner.find_name(state);
    const uint64_t id = rng.below(6);
    if (version_of.contains(id)) {
      CHECK(lives.ask(owner, event({id, 0}, 0), "finish").values[0] == version_of[id]);
      lives.ask(owner, close({id, 0}));
    }
    CHECK(state_of(owner, lives.ask(owner, open(Session{id, 0}, 0), "varied")) == state);
    version_of[id] = version;
    freed += lives.runtime().free_unused();
    if (rng.below(8) > 0) continue;

    // A history names the states of versions that have gone, and whose numbers others have taken.
    journal::Reader reader(lives.disk());
    for (const core::PastStep& step : core::read_history(reader, {id, 0}, 100).steps) {
      if (step.cause == shm::Cause::kOpen) CHECK(step.to == fmt::format("waiting_{}", step.version));
    }
    lives.restart_at(version);
    for (const auto& [text, number] : numbers) REQUIRE(owner.find_name(text) == number);
  }
  CHECK(freed >= 114);
  CHECK(lives.runtime().library().tables().states.size() < 100);
  CHECK(lives.runtime().library().tables().route_code.size() < 16);
  CHECK(lives.runtime().journal_files().back().name > "journal-0000000002");
  CHECK(core::verify(lives.disk()).sessions == version_of.size());

  Lives salvaged(TeamKind::kCpu, {});
  salvaged.replace_journal([&](journal::Disk& disk) { core::salvage(lives.disk(), disk); });
  Channel& heir = salvaged.connect();
  for (const auto& [id, version] : version_of)
    CHECK(salvaged.ask(heir, event({id, 0}, 0), "finish").values[0] == version);
  CHECK(salvaged.load(varied(1)).version == 121);
}

}  // namespace
}  // namespace agentgpu::test

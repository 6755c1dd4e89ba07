// The journal's records of what a step changed: restarts, gaps and `history`.
#include "core/durable/history.hpp"
#include "core/durable/state_tools.hpp"
#include "tests/device/restart_fixture.hpp"
#include "tests/journal/blocks.hpp"
#include "tests/journal/simulated_disk.hpp"

namespace agentgpu::test {
namespace {

using Numbers = std::vector<int64_t>;

// Each event sets only its own var, so a change that came on top of the wrong step would show.
constexpr std::string_view kTriple = R"(
name = "triple"
start = "open"
vars = { setting = 7, a = 0, b = 0, c = 0 }
events = { a = ["to"], b = ["to"], c = ["to"] }
states.open = {}
rules = [
  { on = "a", set = { a = "event.to" } },
  { on = "b", set = { b = "event.to" } },
  { on = "c", set = { c = "event.to" } },
]
)";

// Empty if there is no such session.
Numbers vars_of(Lives& lives, Channel& channel, uint64_t id) {
  const Heard heard = lives.ask(channel, inspect({id, 0}));
  Numbers vars;
  for (uint32_t i = 0; heard.inspection != nullptr && i < heard.inspection->var_count; ++i)
    vars.push_back(heard.inspection->vars[i].value);
  return vars;
}

// A session's steps, and a journal from which blocks can be taken out.
class Gaps {
 public:
  // Each returns the number of the block that has its steps.
  size_t open(uint64_t id) { return commit(Lives::open(owner_, id, "triple")); }
  size_t set(uint64_t id, const char* var, int64_t to) {
    return commit(Lives::send(owner_, id, var, {{"to", to}}));
  }
  size_t resume(uint64_t id) { return commit(Lives::submit(owner_, agentgpu::resume({id, 0}))); }
  size_t close(uint64_t id) { return commit(Lives::submit(owner_, agentgpu::close({id, 0}))); }

  // Its checksums and sequence numbers are sound, so only the changes themselves can tell.
  std::unique_ptr<SimulatedDisk> without(std::initializer_list<size_t> lost) {
    auto disk = std::make_unique<SimulatedDisk>(1);
    journal::Writer writer = reopen(*disk);
    const Bodies bodies = read_all(lives_.disk()).bodies;
    begin_file(writer, bodies[0]);
    for (size_t i = 1; i < bodies.size(); ++i) {
      if (std::ranges::count(lost, i) == 0) append(writer, bodies[i]);
    }
    return disk;
  }

  // Returns how many sessions it stopped.
  uint32_t salvage(std::initializer_list<size_t> lost) {
    core::Findings findings;
    salvaged_.emplace(TeamKind::kCpu, std::initializer_list<std::string_view>{});
    salvaged_->replace_journal([&](journal::Disk& to) { findings = core::salvage(*without(lost), to); });
    CHECK(findings.dropped_records == 0);
    return findings.stopped_sessions;
  }
  Numbers salvaged(uint64_t id) { return vars_of(*salvaged_, salvaged_->connect(), id); }

 private:
  size_t commit(bool is_submitted) {
    REQUIRE(is_submitted);
    REQUIRE(lives_.only(owner_).status == AGENTGPU_APPLIED);
    return read_all(lives_.disk()).bodies.size() - 1;
  }

  Lives lives_{TeamKind::kCpu, {kTriple}};
  Channel& owner_ = lives_.connect();
  std::optional<Lives> salvaged_;
};

TEST_CASE("a salvage stops a session at its first gap, and no other session") {
  Gaps gaps;
  const size_t open = gaps.open(1);
  gaps.open(2);
  std::vector<size_t> steps;
  for (const char* var : {"a", "b", "c"}) {
    steps.push_back(gaps.set(1, var, 1));
    gaps.set(2, var, 2);
  }
  const auto check = [&](std::initializer_list<size_t> lost, uint32_t stopped, const Numbers& vars) {
    CHECK(gaps.salvage(lost) == stopped);
    CHECK(gaps.salvaged(1) == vars);
    CHECK(gaps.salvaged(2) == Numbers{7, 2, 2, 2});
  };
  check({}, 0, {7, 1, 1, 1});
  check({open}, 0, {});
  check({steps[0]}, 1, {7, 0, 0, 0});
  check({steps[1]}, 1, {7, 1, 0, 0});
  check({steps[2]}, 0, {7, 1, 1, 0});
  check({steps[0], steps[2]}, 1, {7, 0, 0, 0});
}

TEST_CASE("outside a salvage, a change that follows no step is damage") {
  Gaps gaps;
  gaps.open(1);
  const size_t step = gaps.set(1, "a", 1);
  gaps.set(1, "b", 1);
  CHECK(core::verify(*gaps.without({})).sessions == 1);
  CHECK_THROWS_WITH_AS(core::verify(*gaps.without({step})),
                       doctest::Contains("a change does not follow its session's last step"),
                       journal::Damage);
}

TEST_CASE("a whole record bridges a gap, and the loss of one makes none") {
  Gaps gaps;
  gaps.open(1);
  const size_t step = gaps.set(1, "a", 1);
  gaps.set(1, "b", 2);
  const size_t whole = gaps.resume(1);
  gaps.set(1, "c", 3);
  for (const size_t lost : {step, whole}) {
    CHECK(gaps.salvage({lost}) == 0);
    CHECK(gaps.salvaged(1) == Numbers{7, 1, 2, 3});
  }
}

TEST_CASE("a change never goes to an earlier run of its key, even at the same step") {
  Gaps gaps;
  gaps.open(1);
  gaps.set(1, "a", 1);
  const size_t close = gaps.close(1);
  const size_t open = gaps.open(1);
  const size_t step = gaps.set(1, "b", 2);
  gaps.set(1, "c", 3);
  gaps.salvage({close, open, step});
  CHECK(gaps.salvaged(1) == Numbers{7, 1, 0, 0});
}

// Var i is set to `event.to + i` if bit `i % 60` of `event.which` is set. One setting lies among them.
std::string widest_program() {
  std::string vars;
  std::string sets;
  for (uint32_t i = 0; i < limits::kVars; ++i) {
    vars += fmt::format("v{} = {}\n", i, INT64_MAX - i);
    if (i != 3) sets += fmt::format("v{0} = 'event.which >> {1} & 1 ? event.to + {0} : v{0}'\n", i, i % 60);
  }
  return fmt::format(R"(
name = "widest"
start = "asking"
events = {{ set = ["which", "to"] }}
states.asking = {{ call = "ask", count = 256 }}
[vars]
{}
[[rules]]
on = "set"
[rules.set]
{})",
                     vars, sets);
}

TEST_CASE("a change holds only the vars that changed, whichever they are, and a restart has them all") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {widest_program()});
    Channel& owner = lives.connect();
    Lives::open(owner, 1, "widest");
    lives.only(owner);
    // Returns how much the journal has grown.
    const auto answer_copy = [&](uint32_t index, int64_t which) {
      const uint64_t before = lives.runtime().journal_figures().bytes;
      Input input = event({1, 0}, 0);
      input.call = 1;
      input.index = index;
      input.flags = AGENTGPU_HAS_SEQ;
      input.seq = index;
      CHECK(lives.ask(owner, input, "set", {{"which", which}, {"to", -int64_t{index} << 50}}).status ==
            AGENTGPU_APPLIED);
      return lives.runtime().journal_figures().bytes - before;
    };
    CHECK(answer_copy(1, -1) > 8 * (limits::kVars - 1));
    CHECK(answer_copy(100, 1 << 4) < 256);
    CHECK(answer_copy(255, 1LL << 35 | 1) < 256);
    const Numbers vars = vars_of(lives, owner, 1);
    REQUIRE(vars.size() == limits::kVars);

    lives.restart_at(1);
    CHECK(vars_of(lives, owner, 1) == vars);
    const Heard heard = lives.ask(owner, inspect({1, 0}));
    CHECK(heard.inspection->seq == 255);
    CHECK(std::to_array(heard.open_indexes) ==
          std::array<uint64_t, 4>{~uint64_t{2}, ~(uint64_t{1} << 36), UINT64_MAX, UINT64_MAX >> 1});
  });
}

std::vector<core::NamedValues> changes_in_history(Lives& lives, uint64_t id) {
  journal::Reader reader(lives.disk());
  std::vector<core::NamedValues> changes;
  for (const core::PastStep& step : core::read_history(reader, {id, 0}, 100).steps)
    changes.push_back(step.changes);
  return changes;
}

TEST_CASE("history has each step's own changes, in order, even if the steps share a round") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {kTriple});
    Channel& owner = lives.connect();
    Lives::open(owner, 1, "triple", {{"setting", 8}});
    Lives::open(owner, 2, "triple");
    Lives::send(owner, 1, "a", {{"to", 1}});
    Lives::send(owner, 2, "a", {{"to", 9}});
    Lives::open(owner, 1, "triple");  // A duplicate, which is recorded in another way.
    Lives::send(owner, 1, "b", {{"to", 2}});
    Lives::send(owner, 1, "b", {{"to", 2}});
    lives.drain(owner);
    CHECK(changes_in_history(lives, 1) ==
          std::vector<core::NamedValues>{{{"setting", 8}}, {{"a", 1}}, {}, {{"b", 2}}, {}});
  });
}

TEST_CASE("history has the steps that a new file got before it had their session") {
  constexpr uint64_t kSessions = 50;
  Lives lives(TeamKind::kCpu, {kTriple}, {.slack_bytes = 0, .images_min = 1});
  Channel& owner = lives.connect();
  for (uint64_t id = 1; id <= kSessions; ++id) Lives::open(owner, id, "triple");
  lives.drain(owner);
  // The compaction copies one session for each commit, and this one last.
  struct Sender : device::RoundObserver {
    Sender(journal::Disk& watched, Channel& sender) : disk(watched), channel(sender) {}
    void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override {
      if (!has_sent && disk.list().size() == 2) has_sent = Lives::send(channel, kSessions, "c", {{"to", 5}});
    }
    journal::Disk& disk;
    Channel& channel;
    bool has_sent = false;
  } sender(lives.disk(), owner);
  for (int i = 0; i < 1000 && (!sender.has_sent || lives.disk().list().size() == 2); ++i) {
    Lives::submit(owner, inspect({1, 0}));
    lives.run(sender);
    for (Decision decision{}; owner.poll({&decision, 1}) > 0;) continue;
  }
  REQUIRE((sender.has_sent && lives.disk().list().size() == 1));
  CHECK(changes_in_history(lives, kSessions) == std::vector<core::NamedValues>{{{"c", 5}}});
  lives.restart_at(1);
  lives.drain(owner);
  CHECK(vars_of(lives, owner, kSessions) == Numbers{7, 0, 0, 5});
}

}  // namespace
}  // namespace agentgpu::test

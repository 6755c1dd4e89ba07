// Sessions with equal settings share one block of them.
#include "tests/device/restart_fixture.hpp"

namespace agentgpu::test {
namespace {

// `count` settings, of which setting i starts at i. A `look` reports the first and the last.
std::string with_settings(const char* name, uint32_t count) {
  std::string text = fmt::format(R"(
name = "{}"
start = "idle"
events = {{ look = [], finish = [] }}
states.idle = {{ report = {{ first = "s0", last = "s{}" }} }}
states.done = {{ final = true }}
rules = [{{ on = "look" }}, {{ on = "finish", goto = "done" }}]
)",
                                 name, count - 1);
  for (uint32_t i = 0; i < count; ++i) text += fmt::format("vars.s{0} = {0}\n", i);
  return text;
}

using FirstAndLast = std::pair<int64_t, int64_t>;

template <typename Runner>
FirstAndLast look_at(Runner& runner, Channel& channel, uint64_t id) {
  const Heard heard = runner.ask(channel, event({id, 0}, 0), "look");
  REQUIRE(heard.status == AGENTGPU_APPLIED);
  return {heard.values[0], heard.values[1]};
}

// Of all sizes together. A GPU's memory can't be read from here, so there it checks nothing.
void check_blocks(Lives& lives, TeamKind team, int64_t in_use, int64_t ever_used_max = Lives::kSessions) {
  if (team == TeamKind::kKernel) return;
  const device::State& state = *lives.runtime().engine().shard(0).state;
  int64_t ever_used = 0;
  int64_t free = 0;
  for (uint32_t pool = device::settings_pool(1); pool < device::kAllPools; ++pool) {
    ever_used += state.used_count.at(pool);
    free += state.free_count.at(pool);
  }
  CHECK(ever_used - free == in_use);
  CHECK(ever_used <= ever_used_max);
}

TEST_CASE("equal settings take one block, also after a restart, until their last session goes") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {with_settings("few", 3)});
    Channel& owner = lives.connect();
    for (uint64_t id = 1; id <= 300; ++id) Lives::open(owner, id, "few");
    Lives::open(owner, 301, "few", {{"s2", 2}});
    lives.drain(owner);
    check_blocks(lives, team, 1);
    lives.restart_at(10);
    check_blocks(lives, team, 1, 2);

    Lives::open(owner, 400, "few", {{"s2", -1}});
    Lives::open(owner, 401, "few", {{"s2", -1}});
    lives.drain(owner);
    check_blocks(lives, team, 2);
    for (uint64_t id = 1; id <= 300; ++id) Lives::submit(owner, close({id, 0}));
    Lives::submit(owner, close({400, 0}));
    lives.drain(owner);
    check_blocks(lives, team, 2);
    // It would overwrite a block that was freed too soon.
    lives.ask(owner, open(Session{500, 0}, 0), "few", {{"s0", 77}, {"s2", 78}});
    CHECK(look_at(lives, owner, 301) == FirstAndLast(0, 2));
    CHECK(look_at(lives, owner, 401) == FirstAndLast(0, -1));

    for (const uint64_t id : {301, 401, 500}) lives.ask(owner, close({id, 0}));
    check_blocks(lives, team, 0);
    // Nor may a freed block be found again.
    lives.ask(owner, open(Session{1, 0}, 0), "few");
    lives.ask(owner, open(Session{2, 0}, 0), "few", {{"s0", 5}});
    check_blocks(lives, team, 2);
    CHECK(look_at(lives, owner, 1) == FirstAndLast(0, 2));
  });
}

TEST_CASE("ever new settings take no more blocks than there are sessions at once") {
  on_every_team([](TeamKind team) {
    Lives lives(team, {with_settings("few", 3)});
    Channel& owner = lives.connect();
    for (int64_t turn = 0; turn < 20; ++turn) {
      for (int64_t id = 1; id <= 50; ++id) Lives::open(owner, id, "few", {{"s0", 100 * turn + id}});
      for (const Heard& heard : lives.drain(owner))
        REQUIRE(heard.values[0] == 100 * turn + heard.session.low);
      check_blocks(lives, team, 50, 50);
      // Half are closed, and the others expire.
      for (uint64_t id = 1; id <= 25; ++id) Lives::submit(owner, close({id, 0}));
      for (uint64_t id = 26; id <= 50; ++id) Lives::send(owner, id, "finish");
      lives.drain(owner);
      lives.jump_to((turn + 1) * 86'400'000);
      lives.run();
      check_blocks(lives, team, 0, 50);
    }
  });
}

TEST_CASE("a full table fits, where each session has the most settings and no two have the same") {
  on_every_team([](TeamKind team) {
    constexpr int64_t kFull = Lives::kSessions;
    static_assert(limits::kVars == 96);
    Lives lives(team, {with_settings("many", 96)});
    Channel& owner = lives.connect();
    for (int64_t id = 1; id <= kFull; ++id) REQUIRE(Lives::open(owner, id, "many", {{"s95", -id}}));
    lives.drain(owner);
    CHECK(lives.ask(owner, open(Session{kFull + 1, 0}, 0), "many").reason == AGENTGPU_REASON_TABLE_FULL);
    // A final session gives way, and its block is free in time.
    lives.ask(owner, event({1, 0}, 0), "finish");
    lives.ask(owner, open(Session{kFull + 1, 0}, 0), "many", {{"s95", -kFull - 1}});
    check_blocks(lives, team, kFull);

    lives.restart_at(10);
    check_blocks(lives, team, kFull);
    for (uint64_t id = 2; id <= kFull + 1; ++id) REQUIRE(Lives::send(owner, id, "look"));
    const std::vector<Heard> all = lives.drain(owner);
    CHECK(all.size() == kFull);
    for (const Heard& heard : all) REQUIRE(heard.values[1] == -static_cast<int64_t>(heard.session.low));
  });
}

TEST_CASE("the settings of other namespaces and programs never show, however alike they are") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    // The shorter one's settings are the start of the longer one's, in a block of the same size.
    for (const char* const space : {"a", "b"}) {
      rig.load(with_settings("two", 2), space);
      rig.load(with_settings("three", 3), space);
    }
    Channel& a = rig.connect("a");
    Channel& b = rig.connect("b");
    for (Channel* const channel : {&a, &b}) {
      Rig::open(*channel, 1, "two");
      Rig::open(*channel, 2, "three");
    }
    Rig::open(a, 3, "three", {{"s0", 1}, {"s2", 0}});
    Rig::open(b, 3, "three", {{"s0", 0}, {"s2", 1}});
    rig.drain(a);
    rig.drain(b);
    CHECK(look_at(rig, a, 3) == FirstAndLast(1, 0));

    for (const uint64_t id : {1, 2, 3}) {
      rig.ask(a, close({id, 0}));
      rig.ask(a, open(Session{id, 0}, 0), "three", {{"s0", 666}, {"s2", id}});
    }
    CHECK(look_at(rig, b, 1) == FirstAndLast(0, 1));
    CHECK(look_at(rig, b, 2) == FirstAndLast(0, 2));
    CHECK(look_at(rig, b, 3) == FirstAndLast(0, 1));
  });
}

}  // namespace
}  // namespace agentgpu::test

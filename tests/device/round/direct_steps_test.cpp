// Direct steps run before a round's waves, and must not overtake or repeat anything.
#include <map>

#include "program/presets.hpp"
#include "tests/device/rig.hpp"
#include "tests/support/marks.hpp"

namespace agentgpu::test {

TEST_CASE("events behind a flood on one session are each applied once") {
  on_every_team([](TeamKind team) {
    constexpr uint64_t kOthers = 300;
    Rig rig(team);
    rig.load(program::preset("tool_loop").value());
    Channel& channel = rig.connect();
    for (uint64_t id = 0; id <= kOthers; ++id) REQUIRE(Rig::open(channel, id, "tool_loop"));
    rig.drain(channel);

    // A round takes only so many inputs of session 0, and leaves all that follow them in the ring.
    forget_marks();
    for (uint64_t id = 1; id <= kOthers; ++id) {
      REQUIRE(Rig::send(channel, 0, "spend", {{"tokens", 1}}));
      REQUIRE(Rig::send(channel, id, "spend", {{"tokens", 7}}));
    }
    CHECK(rig.drain(channel).size() == 2 * kOthers);
    if (team == TeamKind::kCpu) check_marks({Mark::kDirectStep});

    for (uint64_t id = 0; id <= kOthers; ++id) REQUIRE(Rig::send(channel, id, "cancel"));
    std::map<int64_t, uint64_t> sessions_by_tokens;
    for (const Heard& result : rig.drain(channel))
      ++sessions_by_tokens[value_of(result, channel.find_name("tokens")).value()];
    CHECK(sessions_by_tokens == std::map<int64_t, uint64_t>{{7, kOthers}, {kOthers, 1}});
  });
}

TEST_CASE("an event does not overtake its session's close, or an event of another name") {
  on_every_team([](TeamKind team) {
    Rig rig(team);
    rig.load(program::preset("tool_loop").value());
    Channel& channel = rig.connect();
    for (uint64_t id = 0; id < 3; ++id) REQUIRE(Rig::open(channel, id, "tool_loop"));
    rig.drain(channel);

    REQUIRE(Rig::submit(channel, close(Session{0, 0})));
    REQUIRE(Rig::send(channel, 0, "spend", {{"tokens", 1}}));
    REQUIRE(Rig::send(channel, 1, "cancel"));
    REQUIRE(Rig::send(channel, 1, "spend", {{"tokens", 1}}));
    REQUIRE(Rig::send(channel, 2, "spend", {{"tokens", 1}}));
    REQUIRE(Rig::send(channel, 2, "cancel"));
    std::map<uint64_t, std::vector<int>> statuses;
    for (const Heard& one : rig.drain(channel)) statuses[one.session.low].push_back(one.status);
    CHECK(statuses[0] == std::vector<int>{AGENTGPU_APPLIED, AGENTGPU_REFUSED});
    CHECK(statuses[1] == std::vector<int>{AGENTGPU_APPLIED, AGENTGPU_STALE});
    CHECK(statuses[2] == std::vector<int>{AGENTGPU_APPLIED, AGENTGPU_APPLIED});
  });
}

}  // namespace agentgpu::test

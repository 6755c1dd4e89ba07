#include <set>

#include "program/presets.hpp"
#include "tests/scheduler/rig.hpp"

namespace agentgpu::test {
namespace {

// One session of the preset.
class Agent {
 public:
  Agent(Rig::Values vars = {}) {
    rig.load(program::preset("tool_loop").value());
    Rig::open(channel, 0, "tool_loop", vars);
    hear();
  }

  // These return the state after the step.
  std::string answer(const char* name, Rig::Values fields = {}, uint32_t index = 0) {
    Rig::submit(channel, agentgpu::answer(call, 0, {}, index), name, fields);
    return hear();
  }
  std::string send(const char* name) {
    Rig::send(channel, 0, name);
    return hear();
  }
  std::string wait(int64_t ms) {
    rig.pass(ms);
    return hear();
  }
  std::string use_tool(int64_t signature) {
    const std::string state = answer("reply", {{"tokens", 10}, {"tool_calls", 1}, {"signature", signature}});
    return state == "acting" ? answer("result") : state;
  }
  int64_t value(const char* name) { return value_of(last, channel.find_name(name)).value(); }

  Rig rig{TeamKind::kCpu};
  Channel& channel = rig.connect();
  Heard last{};
  Heard call{};

 private:
  std::string hear() {
    last = rig.only(channel);
    if ((last.flags & AGENTGPU_CALL) != 0) call = last;
    return channel.name_text(last.state);
  }
};

TEST_CASE("tool_loop makes no call beyond a budget") {
  Agent steps({{"max_steps", 5}});
  for (int i = 1; i < 5; ++i) CHECK(steps.use_tool(i) == "thinking");
  CHECK(steps.use_tool(5) == "out_of_steps");
  CHECK(steps.value("tokens") == 50);

  Agent tokens({{"max_tokens", 20}});
  CHECK(tokens.use_tool(1) == "thinking");
  CHECK(tokens.use_tool(2) == "out_of_tokens");
}

TEST_CASE("tool_loop stops repeats and alternation, but not varied calls or polling") {
  const auto ending = [](const std::vector<int64_t>& signatures) {
    Agent agent;
    std::string state = "thinking";
    for (const int64_t signature : signatures) {
      REQUIRE(state == "thinking");
      state = agent.use_tool(signature);
    }
    return state;
  };
  CHECK(ending({7, 7, 7, 7}) == "looping");
  CHECK(ending({7, 8, 7, 8, 7}) == "looping");
  CHECK(ending({1, 2, 3, 1, 2, 3, 1, 2, 3}) == "thinking");
  CHECK(ending({0, 0, 0, 0, 0, 0}) == "thinking");
}

TEST_CASE("tool_loop retries no sooner than Retry-After, spread by jitter") {
  Agent agent;
  for (uint64_t id = 1; id <= 100; ++id) {
    Rig::open(agent.channel, id, "tool_loop");
    Rig::send(agent.channel, id, "failure", {{"retry_after_ms", 30'000}});
  }
  agent.rig.drain(agent.channel);
  std::multiset<int64_t> retried_ms;
  while (agent.rig.advance(60'000)) {
    for (size_t n = agent.rig.drain(agent.channel).size(); n > 0; --n) retried_ms.insert(agent.rig.now_ms());
  }
  REQUIRE(retried_ms.size() == 100);
  CHECK(*retried_ms.begin() >= 30'000);
  CHECK(*retried_ms.rbegin() - *retried_ms.begin() > 10'000);
}

TEST_CASE("tool_loop gives up after its attempts, or at once on a permanent failure") {
  Agent agent({{"max_attempts", 3}, {"model_timeout_ms", 5000}});
  CHECK(agent.answer("failure") == "backing_off");
  CHECK(agent.wait(750) == "thinking");
  CHECK(agent.value("attempt") == 2);
  CHECK(agent.wait(5000) == "backing_off");
  CHECK(agent.wait(1500) == "thinking");
  CHECK(agent.answer("failure") == "failed");
  CHECK(Agent().answer("failure", {{"permanent", 1}}) == "failed");
}

TEST_CASE("tool_loop joins parallel tools once, and counts those that fail or time out") {
  Agent agent;
  CHECK(agent.answer("reply", {{"tool_calls", 3}}) == "acting");
  CHECK(agent.answer("result", {{"failed", 1}}, 2) == "acting");
  CHECK(agent.answer("result", {}, 0) == "acting");
  CHECK(agent.answer("result", {}, 1) == "thinking");
  CHECK(agent.value("failed_tools") == 1);
  CHECK(agent.answer("reply", {{"tool_calls", 128}}) == "acting");
  CHECK(agent.answer("result", {}, 127) == "acting");
  CHECK(agent.wait(300'000) == "thinking");
  CHECK(agent.value("failed_tools") == 127);
  CHECK(agent.answer("reply", {{"tool_calls", 1000}}) == "too_many_tools");
}

TEST_CASE("tool_loop chats for its turns, and a result after a cancel is stale") {
  Agent chat({{"turns", 2}});
  CHECK(chat.answer("reply") == "listening");
  CHECK(chat.send("message") == "thinking");
  CHECK(chat.answer("reply") == "done");

  Agent agent;
  agent.answer("reply", {{"tool_calls", 2}});
  CHECK(agent.send("cancel") == "cancelled");
  agent.answer("result");
  CHECK(agent.last.status == AGENTGPU_STALE);
}

}  // namespace
}  // namespace agentgpu::test

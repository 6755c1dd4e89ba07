#include <set>

#include "program/presets.hpp"
#include "tests/device/rig.hpp"

namespace agentgpu::test {
namespace {

// One session of a preset.
class Agent {
 public:
  Agent(Rig::Values vars = {}, const char* preset = "tool_loop") {
    rig.load(program::preset(preset).value());
    Rig::open(*channel, 0, preset, vars);
    hear();
  }

  // These return the state after the step.
  std::string answer(const char* name, Rig::Values fields = {}, uint32_t index = 0) {
    Rig::submit(*channel, agentgpu::answer(call, 0, {}, index), name, fields);
    return hear();
  }
  std::string send(const char* name, Rig::Values fields = {}) {
    Rig::send(*channel, 0, name, fields);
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
  // The owner dies, and another comes this much later.
  std::string take_over(int64_t ms) {
    rig.disconnect(*channel);
    rig.pass(ms);
    channel = &rig.connect();
    Rig::submit(*channel, resume({0, 0}));
    return hear();
  }

  [[nodiscard]] std::string state() const { return state_of(*channel, last); }
  [[nodiscard]] int64_t value(const char* name) const {
    return value_of(last, channel->find_name(name)).value();
  }

  Rig rig{TeamKind::kCpu, {.sessions_max = 200}};
  Channel* channel = &rig.connect();
  Heard last{};
  Heard call{};

 private:
  std::string hear() {
    last = rig.only(*channel);
    if ((last.flags & AGENTGPU_CALL) != 0) call = last;
    return state();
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
  CHECK(tokens.value("tool_calls") == 1);

  Agent calls({{"max_tool_calls", 3}});
  CHECK(calls.use_tool(1) == "thinking");
  CHECK(calls.answer("reply", {{"tool_calls", 3}}) == "out_of_tool_calls");
  CHECK((calls.value("tool_calls") == 1 && calls.value("asked") == 3));

  Agent cost({{"max_cost", 10}});
  CHECK(cost.answer("reply", {{"tool_calls", 1}, {"cost", 4}}) == "acting");
  CHECK(cost.answer("result", {{"cost", 6}, {"tokens", 7}}) == "out_of_cost");
  CHECK((cost.value("cost") == 10 && cost.value("tokens") == 7));

  CHECK(Agent({{"max_ms", 0}}).state() == "out_of_time");
  CHECK(Agent({{"max_ms", 900}}).wait(900) == "out_of_time");
}

TEST_CASE("tool_loop runs no tools of a reply that was cut off or refused, and goes on after a pause") {
  CHECK(Agent().answer("reply", {{"tool_calls", 1}, {"stop", 1}}) == "cut_off");
  CHECK(Agent().answer("reply", {{"tool_calls", 1}, {"stop", 2}}) == "refused");
  Agent agent;
  CHECK(agent.answer("reply", {{"stop", 3}}) == "thinking");
  CHECK(agent.value("step") == 2);
}

TEST_CASE("tool_loop wraps up within its steps, and still ends with the limit that it reached") {
  Agent steps({{"max_steps", 3}, {"wrap_up", 1}});
  for (const int step : {2, 3}) {
    CHECK(steps.use_tool(step) == "thinking");
    CHECK(steps.value("wrap_up") == (step == 3 ? 1 : 0));
  }
  CHECK(steps.answer("reply", {{"tool_calls", 1}}) == "out_of_steps");
  CHECK((steps.value("steps") == 3 && steps.value("tool_calls") == 2));

  Agent failing({{"max_tokens", 10}, {"wrap_up", 1}, {"max_attempts", 2}});
  CHECK(failing.use_tool(1) == "thinking");
  CHECK(failing.answer("failure") == "backing_off");
  CHECK(failing.wait(750) == "thinking");
  CHECK(failing.value("wrap_up") == 1);
  CHECK(failing.answer("failure") == "out_of_tokens");
}

TEST_CASE("tool_loop's deadline starts a wrap-up, and ends only that of another limit") {
  Agent late({{"max_ms", 900}, {"wrap_up", 1}});
  CHECK(late.answer("reply", {{"tool_calls", 2}}) == "acting");
  CHECK(late.wait(900) == "thinking");
  CHECK(late.answer("reply") == "out_of_time");

  Agent at_once({{"max_ms", 0}, {"wrap_up", 1}});
  at_once.rig.pass(5);
  CHECK(at_once.answer("reply") == "out_of_time");
  CHECK(at_once.value("steps") == 1);

  CHECK(Agent({{"max_ms", 900}, {"wrap_up", 1}, {"max_steps", 1}}).wait(900) == "out_of_steps");
}

TEST_CASE("tool_loop reserves before each model call, and waits while others hold the budget") {
  Agent agent({{"reserve", 300}});
  CHECK((agent.state() == "reserving" && agent.value("amount") == 300));
  CHECK(agent.answer("reservation", {{"left", 300}}) == "queueing");
  CHECK(agent.wait(750) == "reserving");
  CHECK(agent.answer("reservation", {{"granted", 1}}) == "thinking");
  CHECK(agent.use_tool(1) == "reserving");
  CHECK(agent.answer("reservation", {{"left", 299}}) == "out_of_budget");
}

TEST_CASE("tool_loop uses no attempt on a call that is deferred or excused, and times no wait") {
  Agent agent({{"max_attempts", 1}, {"model_timeout_ms", 10}});
  CHECK(agent.answer("defer") == "reserving");
  agent.rig.pass(1000);
  CHECK(agent.send("message") == "reserving");
  CHECK(agent.answer("reservation", {{"granted", 1}, {"prepared", 1}}) == "thinking");
  CHECK(agent.value("messages") == 0);
  CHECK(agent.answer("failure", {{"excused", 1}}) == "backing_off");
  CHECK(agent.take_over(750) == "thinking");
  CHECK((agent.value("attempt") == 1 && agent.value("messages") == 1));
  CHECK(agent.answer("failure") == "failed");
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
    Rig::open(*agent.channel, id, "tool_loop");
    Rig::send(*agent.channel, id, "failure", {{"retry_after_ms", 30'000}});
  }
  agent.rig.drain(*agent.channel);
  std::multiset<int64_t> retried_ms;
  while (agent.rig.advance(60'000)) {
    for (size_t n = agent.rig.drain(*agent.channel).size(); n > 0; --n) retried_ms.insert(agent.rig.now_ms());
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

TEST_CASE("tool_loop uses no attempt on a model call whose owner has died") {
  Agent agent({{"max_attempts", 1}});
  CHECK(agent.take_over(86'400'000) == "thinking");
  CHECK(agent.last.has(AGENTGPU_REDELIVERED));
  CHECK(agent.answer("lost") == "thinking");
  CHECK((agent.value("attempt") == 1 && agent.last.call == 2));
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

TEST_CASE("tool_loop answers each message once, also one that came during the last answer") {
  Agent agent;
  CHECK(agent.send("message", {{"number", 1}}) == "thinking");
  CHECK(agent.answer("reply") == "thinking");
  CHECK(agent.value("messages") == 1);
  agent.send("message", {{"number", 1}});
  CHECK(agent.answer("reply") == "done");

  Agent chat({{"turns", 9}, {"max_steps", 1}});
  CHECK(chat.answer("reply") == "listening");
  CHECK(chat.send("message", {{"number", 2}}) == "thinking");
  CHECK(chat.answer("reply") == "listening");
  CHECK(chat.send("message", {{"number", 1}}) == "listening");
  CHECK(chat.send("finish") == "done");
  CHECK((chat.value("steps") == 2 && chat.value("messages") == 2));
}

TEST_CASE("tool_loop counts what a lost attempt has spent before it tries again") {
  Agent agent({{"max_tokens", 100}, {"max_cost", 10}});
  CHECK(agent.send("spend", {{"tokens", 100}, {"cost", 7}}) == "thinking");
  CHECK(agent.send("lost") == "out_of_tokens");
  CHECK((agent.value("tokens") == 100 && agent.value("cost") == 7));
}

Agent tool_call(Rig::Values vars = {}) { return {vars, "tool_call"}; }

TEST_CASE("tool_call runs only once approved, however long it then waits for an owner") {
  Agent call = tool_call({{"needs_approval", 1}});
  Channel& person = call.rig.connect();
  call.rig.disconnect(*call.channel);
  CHECK(call.rig.ask(person, event({0, 0}, 0), "approve").has(AGENTGPU_ELSEWHERE));
  call.channel = &call.rig.connect();
  CHECK(call.take_over(86'400'000) == "running");
  CHECK((call.value("attempt") == 1 && !call.last.has(AGENTGPU_REDELIVERED)));
  CHECK(call.answer("success") == "succeeded");

  Agent denied = tool_call({{"needs_approval", 1}});
  CHECK(denied.answer("deny", {{"note", 7}}) == "denied");
  CHECK(denied.value("note") == 7);
  CHECK(tool_call({{"needs_approval", 1}, {"approval_timeout_ms", 50}}).wait(50) == "unanswered");
  CHECK(tool_call({{"needs_approval", 1}}).send("cancel") == "cancelled");
}

TEST_CASE("tool_call repeats a tool that isn't safe to repeat only after a harmless failure") {
  CHECK(tool_call().answer("failure") == "failed");
  CHECK(tool_call().wait(300'000) == "timed_out");
  CHECK(tool_call().answer("lost") == "unknown");
  CHECK(tool_call().answer("failure", {{"harmless", 1}}) == "backing_off");
  CHECK(tool_call().answer("failure", {{"harmless", 1}, {"permanent", 1}}) == "failed");
}

TEST_CASE("tool_call bounds the attempts and the losses of a safe tool, and an absent owner uses neither") {
  Agent call = tool_call({{"safe_to_repeat", 1}, {"timeout_ms", 1000}});
  CHECK(call.answer("failure") == "backing_off");
  CHECK(call.take_over(86'400'000) == "running");
  CHECK((call.value("attempt") == 2 && !call.last.has(AGENTGPU_REDELIVERED)));
  CHECK(call.wait(1000) == "backing_off");
  CHECK(call.take_over(1500) == "running");
  CHECK(call.wait(1000) == "timed_out");
  CHECK(call.value("attempts") == 3);

  Agent fatal = tool_call({{"safe_to_repeat", 1}});
  for (int losses = 0; losses < 3; ++losses) CHECK(fatal.answer("lost") == "running");
  CHECK(fatal.value("attempt") == 1);
  CHECK(fatal.answer("lost") == "unknown");
}

TEST_CASE("tool_call with a delay is a timer, which runs nothing and needs no owner") {
  Agent timer = tool_call({{"delay_ms", 1000}, {"reserve", 1}});
  CHECK((timer.state() == "sleeping" && !timer.last.has(AGENTGPU_CALL)));
  CHECK(timer.take_over(999) == "sleeping");
  CHECK(timer.wait(1) == "succeeded");
  CHECK(timer.value("attempts") == 0);

  CHECK(tool_call({{"delay_ms", 1000}}).take_over(1000) == "succeeded");
  CHECK(tool_call({{"delay_ms", 1000}}).send("cancel") == "cancelled");
}

TEST_CASE("tool_call waits for shared limits first or when deferred, untimed and with no attempt used") {
  Agent call = tool_call({{"reserve", 1}, {"max_attempts", 1}, {"timeout_ms", 1000}});
  CHECK((call.state() == "reserving" && call.last.has(AGENTGPU_CALL)));
  for (int turn = 0; turn < 3; ++turn) {
    call.rig.pass(86'400'000);
    CHECK(call.answer("grant") == "running");
    CHECK(call.value("attempt") == 1);
    CHECK(call.answer("defer") == "reserving");
  }
  CHECK(call.answer("grant") == "running");
  CHECK(call.answer("success") == "succeeded");
  CHECK(call.value("attempts") == 1);

  CHECK(tool_call({{"reserve", 1}}).send("cancel") == "cancelled");
}

TEST_CASE("tool_call holds nothing while it asks or backs off, and leaves it to its client to defer then") {
  Agent call = tool_call({{"needs_approval", 1}, {"reserve", 1}, {"safe_to_repeat", 1}});
  CHECK(call.state() == "asking");
  CHECK(call.answer("approve") == "running");
  CHECK(call.answer("failure") == "backing_off");
  CHECK(call.wait(750) == "running");
  CHECK(call.answer("defer") == "reserving");
  CHECK(call.answer("grant") == "running");
  CHECK(call.value("attempt") == 2);
}

TEST_CASE("tool_call uses no attempt on an excused failure, but repeats no unsafe tool for one") {
  Agent call = tool_call({{"safe_to_repeat", 1}, {"max_attempts", 1}});
  for (int turn = 0; turn < 5; ++turn) {
    CHECK(call.answer("failure", {{"excused", 1}}) == "backing_off");
    CHECK(call.wait(750) == "running");  // The wait has not doubled.
    CHECK(call.value("attempt") == 1);
  }
  CHECK(call.answer("failure") == "failed");
  CHECK(call.value("attempts") == 1);

  CHECK(tool_call().answer("failure", {{"excused", 1}}) == "failed");
  CHECK(tool_call({{"safe_to_repeat", 1}}).answer("failure", {{"excused", 1}, {"permanent", 1}}) == "failed");
}

struct Flow : Agent {
  Flow(Rig::Values vars = {}) : Agent(vars, "flow") {}

  std::string step(int64_t number) { return send("step", {{"number", number}}); }
  std::string call_model(int64_t number) { return send("step", {{"number", number}, {"is_model", 1}}); }
  // Only of one that has ended.
  [[nodiscard]] bool has_counted(int64_t steps, int64_t tool_calls) const {
    return value("steps") == steps && value("tool_calls") == tool_calls;
  }
};

TEST_CASE("flow limits its model calls and its other steps apart") {
  Flow models({{"max_steps", 2}});
  for (const int64_t number : {1, 3}) CHECK(models.call_model(number) == "acting");
  CHECK(models.step(5) == "acting");
  CHECK(models.call_model(7) == "out_of_steps");
  CHECK(models.has_counted(2, 1));

  Flow others({{"max_tool_calls", 1}});
  CHECK(others.step(1) == "acting");
  CHECK(others.call_model(3) == "acting");
  CHECK(others.step(5) == "out_of_tool_calls");
  CHECK((others.has_counted(1, 1) && others.value("asked") == 1));

  Flow retried({{"max_steps", 1}, {"steps", 7}, {"turn_start", 7}});
  CHECK(retried.call_model(20) == "acting");
  CHECK(retried.call_model(22) == "out_of_steps");
  CHECK(retried.has_counted(8, 0));
}

TEST_CASE("flow admits no new step once its tokens or its cost are spent, but may still finish") {
  Flow tokens({{"max_tokens", 20}});
  CHECK(tokens.send("spend", {{"tokens", 19}}) == "acting");
  CHECK(tokens.step(1) == "acting");
  CHECK(tokens.send("spend", {{"tokens", 1}, {"cost", 3}}) == "acting");
  CHECK(tokens.step(3) == "out_of_tokens");
  CHECK((tokens.value("tokens") == 20 && tokens.value("cost") == 3 && tokens.has_counted(0, 1)));

  CHECK(Flow({{"max_cost", 10}, {"cost", 9}}).call_model(1) == "acting");
  CHECK(Flow({{"max_cost", 10}, {"cost", 10}}).call_model(1) == "out_of_cost");
  CHECK(Flow({{"max_cost", 10}, {"cost", 99}}).send("finish") == "done");
}

TEST_CASE("flow admits a step again after a crash, even at a limit, and counts it once") {
  Flow flow({{"max_steps", 1}, {"max_tool_calls", 1}, {"max_tokens", 10}});
  flow.call_model(1);
  flow.step(2);
  flow.send("spend", {{"tokens", 10}});
  CHECK(flow.take_over(1000) == "acting");
  CHECK(flow.call_model(1) == "acting");
  CHECK(flow.last.status == AGENTGPU_APPLIED);
  CHECK(flow.step(2) == "acting");
  CHECK(flow.send("finish") == "done");
  CHECK(flow.has_counted(1, 1));
}

TEST_CASE("flow ends on a reply that repeats or asks for too much, and on nothing less") {
  CHECK(Flow().send("reply", {{"repeats", 2}, {"tool_calls", 128}}) == "acting");
  CHECK(Flow().send("reply", {{"repeats", 3}}) == "looping");
  Flow wide;
  CHECK(wide.send("reply", {{"tool_calls", 129}}) == "too_many_tools");
  CHECK(wide.value("asked") == 129);
}

TEST_CASE("flow issues its call again for each signal, with the highest number so far") {
  Flow flow;
  CHECK((flow.last.has(AGENTGPU_CALL) && flow.value("messages") == 0));
  const uint32_t first_call = flow.call.call;
  flow.step(1);
  CHECK_FALSE(flow.last.has(AGENTGPU_CALL));
  for (const auto& [number, highest] : {std::pair{0, 1}, {4, 4}, {2, 4}, {0, 5}}) {
    CHECK(flow.send("message", {{"number", number}}) == "acting");
    CHECK((flow.last.has(AGENTGPU_CALL) && flow.value("messages") == highest));
  }
  CHECK(flow.call.call == first_call + 4);
}

TEST_CASE("flow ends as its client says, or at its deadline with or without an owner") {
  CHECK(Flow().send("finish") == "done");
  CHECK(Flow().send("fail") == "failed");
  CHECK(Flow().send("cancel") == "cancelled");
  CHECK(Flow().send("deny") == "out_of_budget");
  CHECK(Flow({{"max_ms", 900}}).wait(900) == "out_of_time");

  Flow flow({{"max_ms", 900}});
  CHECK(flow.take_over(899) == "acting");
  flow.send("message");  // It doesn't put the deadline off.
  CHECK(flow.take_over(1) == "out_of_time");
}

struct Budget : Agent {
  Budget() : Agent({{"total", 1000}, {"hold_ms", 100}}, "budget") {}

  int64_t reserve(int64_t amount) {
    send("reserve", {{"amount", amount}});
    return value("ticket");
  }
  void settle(int64_t ticket, int64_t amount, int64_t used) {
    send("settle", {{"ticket", ticket}, {"amount", amount}, {"used", used}});
  }
  [[nodiscard]] bool stands_at(int64_t spent, int64_t held) const {
    return value("spent") == spent && value("held") == held;
  }
};

TEST_CASE("budget grants 3 of 10 that reserve 300 of 1,000 at once, and more as they settle") {
  Budget budget;
  for (int i = 0; i < 10; ++i) Rig::send(*budget.channel, 0, "reserve", {{"amount", 300}});
  std::vector<int64_t> tickets;
  for (const Heard& heard : budget.rig.drain(*budget.channel)) tickets.push_back(heard.values[0]);
  CHECK(tickets == std::vector<int64_t>{1, 1, 1, 0, 0, 0, 0, 0, 0, 0});

  budget.settle(1, 300, 100);
  CHECK(budget.stands_at(100, 600));
  CHECK(budget.reserve(301) == 0);
  CHECK(budget.reserve(300) == 1);
  for (const int64_t used : {0, 450, 500}) budget.settle(1, 300, used);
  CHECK((budget.stands_at(1050, 0) && budget.state() == "idle" && budget.value("left") == -50));
  CHECK(budget.reserve(1) == 0);
  budget.send("resize", {{"total", 1051}});
  CHECK(budget.reserve(1) != 0);
}

TEST_CASE("budget takes back what a dead holder reserved, and a late settle frees no one else's") {
  Budget budget;
  const int64_t dead = budget.reserve(600);
  budget.wait(100);
  const int64_t slow = budget.reserve(400);
  CHECK(budget.reserve(1) == 0);
  budget.wait(100);
  CHECK(budget.stands_at(0, 400));
  CHECK(budget.reserve(100) != 0);
  budget.settle(dead, 600, 50);
  CHECK(budget.stands_at(50, 500));
  budget.settle(slow, 400, 10);
  CHECK(budget.stands_at(60, 100));
}

}  // namespace
}  // namespace agentgpu::test

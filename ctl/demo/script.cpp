#include "ctl/demo/script.hpp"

#include <initializer_list>
#include <utility>

namespace agentgpu::ctl::demo {
namespace {

using Outcome = ModelCall::Outcome;
using Stop = ModelCall::Stop;
using Tools = ModelCall::Tools;

// `send` and `await_timer` begin a step, and the functions named for states say which state it must end in.
class ScriptWriter {
 public:
  ScriptWriter(const Scenario& scenario, Client& client)
      : scenario_(scenario), settings_(scenario.settings), client_(client) {}

  Script write() && {
    open();
    for (const ModelCall& call : scenario_.calls) {
      if (!ended_) add_call(call);
    }
    if (!ended_) {
      send("cancel", 0);
      finish("cancelled");
    }
    return std::move(script_);
  }

 private:
  using Named = std::initializer_list<std::pair<const char*, int64_t>>;

  template <typename Container>
  void add(Container& values, Named named) {
    for (const auto& [name, value] : named) values.push_back({client_.name(name), value});
  }

  Expected& expected() { return script_.steps.back().expected; }

  void open() {
    script_.program = client_.name("tool_loop");
    add(script_.vars, {{"max_steps", settings_.max_steps},
                       {"max_tool_calls", settings_.max_tool_calls},
                       {"max_tokens", settings_.max_tokens},
                       {"max_cost", settings_.max_cost},
                       {"max_ms", settings_.max_ms},
                       {"max_repeats", settings_.max_repeats},
                       {"max_parallel", settings_.max_parallel},
                       {"max_attempts", settings_.max_attempts},
                       {"backoff_ms", settings_.backoff_ms},
                       {"model_timeout_ms", settings_.model_timeout_ms},
                       {"tool_timeout_ms", settings_.tool_timeout_ms},
                       {"turns", settings_.turns},
                       {"reserve", settings_.reserve}});
    script_.steps.emplace_back();
    think();
  }

  void send(const char* event, uint32_t call, Named fields = {}, uint32_t index = 0) {
    Step& step = script_.steps.emplace_back();
    step.event = client_.name(event);
    step.call = call;
    step.index = index;
    add(step.fields, fields);
  }

  void await_timer() {
    script_.steps.emplace_back();
    expected().status = AGENTGPU_TIMER;
    expected().flags = AGENTGPU_NOTICE;
  }

  void add_call(const ModelCall& call) {
    if (std::exchange(listening_, false)) {
      send("message", 0);
      ++messages_;
      think();
      if (ended_) return;
    }
    if (call.outcome == Outcome::kReply) return take_reply(call);

    const bool permanent = call.outcome == Outcome::kPermanentFailure;
    if (call.outcome == Outcome::kSilence) {
      await_timer();
    } else {
      send("failure", call_id_, {{"retry_after_ms", call.retry_after_ms}, {"permanent", permanent ? 1 : 0}});
    }
    ++attempts_;
    if (permanent || attempts_ >= settings_.max_attempts) return finish("failed", {{"attempts", attempts_}});
    expect_state("backing_off");
    await_timer();
    think();
  }

  void take_reply(const ModelCall& call) {
    send("reply", call_id_,
         {{"tokens", call.tokens},
          {"tool_calls", call.tool_calls},
          {"signature", call.signature},
          {"cost", call.cost},
          {"stop", static_cast<int64_t>(call.stop)}});
    ++steps_;
    tokens_ += call.tokens;
    cost_ += call.cost;
    if (call.stop != Stop::kComplete) return finish(call.stop == Stop::kCutOff ? "cut_off" : "refused");
    attempts_ = failed_tools_ = 0;
    if (call.tool_calls == 0) return listen();

    const bool repeated =
        call.signature != 0 && (call.signature == recent_[0] || call.signature == recent_[1]);
    repeats_ = repeated ? repeats_ + 1 : 0;
    recent_ = {call.signature, recent_[0]};
    if (const char* ending = spent_limit()) return finish(ending);
    if (repeats_ >= settings_.max_repeats) return finish("looping");
    if (call.tool_calls > settings_.max_parallel)
      return finish("too_many_tools", {{"asked", call.tool_calls}});
    if (tool_calls_ + call.tool_calls > settings_.max_tool_calls)
      return finish("out_of_tool_calls", {{"asked", call.tool_calls}});

    tool_calls_ += call.tool_calls;
    issue("acting", "run_tool", call.tool_calls, {{"step", steps_}});
    if (call.tools == Tools::kAnswerLate) return time_out_tools(call);
    if (call.tools != Tools::kNeverAnswer) answer_tools(call);
  }

  // The last copy answers first, since tools finish in any order.
  void answer_tools(const ModelCall& call) {
    for (uint32_t index = call.tool_calls - 1; index > 0; --index) {
      send("result", call_id_, {{"failed", index < call.failed_tools ? 1 : 0}}, index);
      expect_state("acting");
    }
    if (call.tools == Tools::kAnswerTwice) {
      send("result", call_id_, {{"failed", 1}}, 1);
      expect_state("acting", AGENTGPU_DUPLICATE);
    }
    send("result", call_id_, {{"failed", call.failed_tools > 0 ? 1 : 0}});
    failed_tools_ = call.failed_tools;
    think();
  }

  void time_out_tools(const ModelCall& call) {
    const uint32_t given_up = call_id_;
    await_timer();
    failed_tools_ = call.tool_calls;
    think();
    if (ended_) return;
    send("result", given_up);
    expect_state("thinking", AGENTGPU_STALE);
  }

  // The ending for a limit that is used up, or null.
  [[nodiscard]] const char* spent_limit() const {
    if (tokens_ >= settings_.max_tokens) return "out_of_tokens";
    if (cost_ >= settings_.max_cost) return "out_of_cost";
    return settings_.max_ms == 0 ? "out_of_time" : nullptr;
  }

  bool reserve() {
    issue("reserving", "reserve", 1, {{"amount", settings_.reserve}});
    const bool is_granted = ++reservations_ <= scenario_.reservations;
    send("reservation", call_id_, {{"granted", is_granted ? 1 : 0}});
    return is_granted;
  }

  void think() {
    if (const char* ending = spent_limit()) return finish(ending);
    if (steps_ - turn_start_ >= settings_.max_steps) return finish("out_of_steps");
    if (settings_.reserve > 0 && !reserve()) return finish("out_of_budget");
    issue("thinking", "call_model", 1,
          {{"step", steps_ + 1},
           {"attempt", attempts_ + 1},
           {"failed_tools", failed_tools_},
           {"messages", messages_},
           {"wrap_up", 0}});
  }

  void listen() {
    recent_ = {};
    repeats_ = 0;
    if (++turns_ >= settings_.turns) return finish("done");
    turn_start_ = steps_;
    listening_ = true;
    expect_state("listening");
  }

  void expect_state(const char* state) { expected().state = client_.name(state); }
  void expect_state(const char* state, uint8_t status) {
    expect_state(state);
    expected().status = status;
  }

  void issue(const char* state, const char* effect, uint32_t count, Named args) {
    expect_state(state);
    expected().flags |= AGENTGPU_CALL;
    expected().call = ++call_id_;
    expected().effect = client_.name(effect);
    expected().count = static_cast<uint16_t>(count);
    add(expected().values, args);
  }

  void finish(const char* state, Named more = {}) {
    expect_state(state);
    expected().flags |= AGENTGPU_FINAL | AGENTGPU_RESULT;
    add(expected().values, {{"steps", steps_},
                            {"tool_calls", tool_calls_},
                            {"tokens", tokens_},
                            {"cost", cost_},
                            {"messages", messages_}});
    add(expected().values, more);
    ended_ = true;
  }

  const Scenario& scenario_;
  const Settings& settings_;
  Client& client_;
  Script script_;

  uint32_t call_id_ = 0;
  int64_t steps_ = 0;
  int64_t turn_start_ = 0;
  int64_t tool_calls_ = 0;
  int64_t tokens_ = 0;
  int64_t cost_ = 0;
  int64_t messages_ = 0;
  int64_t reservations_ = 0;
  int64_t turns_ = 0;
  int64_t attempts_ = 0;
  int64_t failed_tools_ = 0;
  int64_t repeats_ = 0;
  std::array<int64_t, 2> recent_{};  // Signatures, the latest first.
  bool listening_ = false;
  bool ended_ = false;
};

}  // namespace

std::vector<Script> write_scripts(const std::vector<Scenario>& scenarios, const std::string& socket) {
  Client client(socket);
  std::vector<Script> scripts;
  scripts.reserve(scenarios.size());
  for (const Scenario& scenario : scenarios) scripts.push_back(ScriptWriter(scenario, client).write());
  return scripts;
}

}  // namespace agentgpu::ctl::demo

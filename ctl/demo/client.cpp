#include "ctl/demo/client.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <stdexcept>

#include "ctl/output/decision.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::ctl::demo {
namespace {

constexpr std::chrono::seconds kDecisionTimeout{30};

std::string key_of(uint32_t number) { return fmt::format("demo-{}", number); }

bool matches(const Decision& decision, const Expected& expected) {
  const bool same_call = (expected.flags & AGENTGPU_CALL) == 0 ||
                         (decision.call == expected.call && decision.effect == expected.effect &&
                          decision.count == expected.count);
  return decision.status == expected.status && decision.reason == AGENTGPU_REASON_NONE &&
         decision.state == expected.state && decision.flags == expected.flags && same_call &&
         decision.value_count == expected.values.size() &&
         std::ranges::all_of(expected.values, [&](const Value& value) {
           return value_of(decision, value.name) == value.value;
         });
}

std::string describe(const Decision& decision, const Client& client) {
  Json object = Json::object();
  object.set("status", agentgpu_status_text(decision.status));
  if (decision.status == AGENTGPU_REFUSED)
    return object.set("reason", agentgpu_reason_text(decision.reason)).text();
  add_outcome(object, decision, [&](Name name) { return client.text(name); });
  return object.text();
}

std::string describe(const Expected& expected, const Client& client) {
  Decision decision{};
  decision.status = expected.status;
  decision.flags = expected.flags;
  decision.state = expected.state;
  decision.call = expected.call;
  decision.effect = expected.effect;
  decision.count = expected.count;
  for (const Value& value : expected.values) {
    decision.value_names[decision.value_count] = value.name;
    decision.values[decision.value_count++] = value.value;
  }
  return describe(decision, client);
}

class ScriptRunner {
 public:
  ScriptRunner(const std::string& socket, const std::vector<Script>& scripts, uint32_t first, uint32_t end)
      : client_(socket), first_(first) {
    agents_.reserve(end - first);
    for (uint32_t number = first; number < end; ++number) {
      agents_.push_back({.session = session_of(key_of(number)), .script = &scripts[number % scripts.size()]});
      ready_.push_back(number - first);
    }
    for (size_t i = 0; i < kEndings.size(); ++i) endings_[i] = client_.name(std::string(kEndings[i]));
  }

  Tally run() {
    std::vector<Decision> buffer(kWindow);
    tally_.began_ns = shm::monotonic_ns();
    while (!ready_.empty() || in_flight_ > 0) {
      fill_window();
      const auto decisions = client_.wait(buffer, kDecisionTimeout);
      if (decisions.empty()) fail_on_silence();
      tally_.ended_ns = shm::monotonic_ns();
      for (const Decision& decision : decisions) check(decision, tally_.ended_ns);
    }
    return tally_;
  }

 private:
  struct Agent {
    Session session{};
    const Script* script = nullptr;
    uint64_t run = 0;
    int64_t sent_ns = 0;
    uint32_t step = 0;     // The next one to be decided.
    uint32_t awaited = 0;  // That step, once sent, and the timers that follow it.
  };

  Input input_for(uint32_t tag) {
    const Agent& agent = agents_[tag];
    if (agent.step == 0)
      return open(keys_.emplace_back(key_of(first_ + tag)), agent.script->program, agent.script->vars);
    const Step& step = agent.script->steps[agent.step];
    Input input = event(agent.session, step.event, {step.fields.data(), step.fields.size()});
    input.run = agent.run;
    input.call = step.call;
    input.index = step.index;
    return input;
  }

  void fill_window() {
    const int64_t now_ns = shm::monotonic_ns();
    inputs_.clear();
    keys_.clear();
    for (; !ready_.empty() && in_flight_ < kWindow; ready_.pop_front()) {
      Agent& agent = agents_[ready_.front()];
      const std::vector<Step>& steps = agent.script->steps;
      inputs_.emplace_back(input_for(ready_.front())).tag = ready_.front();
      agent.sent_ns = now_ns;
      agent.awaited = 1;
      while (agent.step + agent.awaited < steps.size() && steps[agent.step + agent.awaited].is_timer())
        ++agent.awaited;
      in_flight_ += agent.awaited;
    }
    if (!inputs_.empty() && client_.submit(inputs_) != inputs_.size()) {
      throw std::runtime_error("the input ring is full, though most of its inputs have been decided");
    }
  }

  void check(const Decision& decision, int64_t now_ns) {
    if (decision.tag >= agents_.size() || !is_awaited(decision, agents_[decision.tag])) {
      throw std::runtime_error(
          fmt::format("a decision came that no session awaits, with tag {} and run {}: {}", decision.tag,
                      decision.run, describe(decision, client_)));
    }
    Agent& agent = agents_[decision.tag];
    const Step& step = agent.script->steps[agent.step];
    if (!matches(decision, step.expected)) fail(decision.tag, describe(decision, client_));

    if (step.is_timer()) {
      ++tally_.timers;
    } else {
      tally_.latency_ns.add(now_ns - agent.sent_ns);
    }
    agent.run = decision.run;
    ++agent.step;
    --agent.awaited;
    --in_flight_;
    if ((decision.flags & AGENTGPU_FINAL) != 0) {
      ++tally_.endings.at(std::ranges::find(endings_, decision.state) - endings_.begin());
    } else if (agent.awaited == 0) {
      ready_.push_back(decision.tag);
    }
  }

  static bool is_awaited(const Decision& decision, const Agent& agent) {
    const bool same_key =
        decision.session.low == agent.session.low && decision.session.high == agent.session.high;
    const bool same_run = decision.run == agent.run || agent.step == 0 || decision.status == AGENTGPU_REFUSED;
    return agent.awaited > 0 && same_key && same_run;
  }

  [[noreturn]] void fail_on_silence() const {
    const auto waiting = std::ranges::find_if(agents_, [](const Agent& agent) { return agent.awaited > 0; });
    fail(static_cast<uint32_t>(waiting - agents_.begin()),
         fmt::format("nothing in {} s", kDecisionTimeout.count()));
  }

  [[noreturn]] void fail(uint32_t tag, std::string_view got) const {
    const Agent& agent = agents_[tag];
    const Step& step = agent.script->steps[agent.step];
    std::string_view cause = client_.text(step.event);
    if (cause.empty()) cause = step.is_timer() ? "timeout" : "open";
    throw std::runtime_error(
        fmt::format("mismatch in session {} at step {} ({})\n  expected {}\n  got      {}",
                    key_of(first_ + tag), agent.step + 1, cause, describe(step.expected, client_), got));
  }

  Client client_;
  uint32_t first_;
  std::array<Name, kEndings.size()> endings_{};
  std::vector<Agent> agents_;  // By tag.
  std::deque<uint32_t> ready_;
  std::vector<Input> inputs_;
  std::deque<std::string> keys_;  // That `inputs_` point at.
  uint32_t in_flight_ = 0;
  Tally tally_;
};

}  // namespace

Tally drive_sessions(const std::string& socket, const std::vector<Script>& scripts, uint32_t first,
                     uint32_t end) {
  return ScriptRunner(socket, scripts, first, end).run();
}

}  // namespace agentgpu::ctl::demo

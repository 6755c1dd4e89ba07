// Plays the script for one agent at a time: makes the input that it sends next, and judges the decision.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "agentgpu/agentgpu.hpp"
#include "ctl/bench/script.hpp"

namespace agentgpu::bench {

// It has one session at a time, and at most one input in flight.
struct Agent {
  enum Phase : uint8_t {
    kIdle,  // Its session waits for the next event.
    kAwaitsEvent,
    kEnded,  // Its session is final.
    kAwaitsClose,
    kVacant,  // It has no session.
    kAwaitsOpen,
  };

  Session session{};
  uint64_t run = 0;
  Script::Place place = 0;  // These two already count the input in flight.
  uint8_t call = 0;
  Phase phase = kVacant;
  uint32_t arrival = 0;  // In an open loop, the number of the input in flight.
};
static_assert(sizeof(Agent) == 32);

class Player {
  // Settings, and then what an open in mid-life adds.
  static constexpr std::array kVarNames{
      "max_cost",   "model_timeout_ms", "tool_timeout_ms", "turns", "max_ms",   "steps",
      "turn_start", "tool_calls",       "tokens",          "cost",  "messages", "seen"};

 public:
  // What an input points at.
  using Fields = std::array<Value, 4>;
  struct Opening {
    std::array<Value, kVarNames.size()> vars;
    Keys::Text key;
  };

  template <typename Server>
  explicit Player(Server& server) : program_(server.name(kProgram)) {
    const auto name = [&](const char* text) { return server.name(text); };
    std::ranges::transform(kStateNames, states_.begin(), name);
    std::ranges::transform(kVarNames, vars_.begin(), name);
    std::ranges::transform(kEventShapes, events_.begin(), [&](const EventShape& shape) {
      return Shape{name(shape.name), name(shape.first_field), shape.field_count, shape.answers_call};
    });
    named_fields_ = {{{}, {name("tool_calls"), 0}, {name("signature"), 0}, {name("cost"), 0}}};
  }

  // For the sessions that it opens from now on. Their keys contain `prefix`.
  void configure(Timers timers, uint32_t prefix) {
    timers_ = timers;
    keys_ = Keys(prefix);
  }

  // What `next_event` expects its `fields` to start as.
  [[nodiscard]] const Fields& named_fields() const { return named_fields_; }

  Input open_new(Agent& agent, Opening& opening) {
    return open_at(script_.any_start(next_random(random_)), agent, opening);
  }

  // As the Python package opens a chat's later turn, with the totals so far. Every model call is as likely.
  Input open_in_mid_life(Agent& agent, Opening& opening) {
    return open_at(script_.any_model_call(next_random(random_)), agent, opening);
  }

  // Free of branches, for the same reason as the script is a table.
  Input next_event(Agent& agent, Fields& fields) const {
    const Move& move = script_.move(++agent.place);
    const Shape& shape = events_[move.event];
    const uint32_t answered_call = agent.call * uint32_t{shape.answers_call};
    fields[0] = {shape.first_field, move.first_value};
    fields[1].value = move.copies;
    fields[2].value = move.step;  // Python's signature for tool calls that are no repeat.
    fields[3].value = move.first_value * kTokenCost;
    agent.call = static_cast<uint8_t>(agent.call + int{move.copies != 0});
    agent.phase = Agent::kAwaitsEvent;
    return {.session = agent.session,
            .run = agent.run,
            .seq = 0,
            .values = fields.data(),
            .key = nullptr,
            .key_bytes = 0,
            .value_count = shape.field_count,
            .tag = 0,
            .call = answered_call,
            .index = move.index,
            .name = shape.name,
            .kind = AGENTGPU_EVENT,
            .flags = 0};
  }

  static Input close(Agent& agent) {
    Input input = agentgpu::close(agent.session);
    input.run = agent.run;
    agent.phase = Agent::kAwaitsClose;
    return input;
  }

  // Whether this is the right decision for an event or an open, and the session goes on. Likewise free of
  // branches.
  [[nodiscard]] bool is_right_step(const Agent& agent, const Decision& decision) const {
    const Move& move = script_.move(agent.place);
    const auto calls = uint64_t{move.copies != 0};
    const uint64_t wrong_call =
        (decision.call ^ agent.call) | (decision.count ^ move.copies) | (decision.values[0] ^ move.step);
    return ((decision.status ^ AGENTGPU_APPLIED) | (decision.flags ^ (calls * AGENTGPU_CALL)) |
            (decision.state ^ states_[move.to]) | (decision.run ^ agent.run) | (calls * wrong_call) |
            uint64_t{move.to == kDone}) == 0;
  }

  [[nodiscard]] bool is_right_ending(const Agent& agent, const Decision& decision) const {
    return script_.move(agent.place).to == kDone && decision.status == AGENTGPU_APPLIED &&
           decision.flags == (AGENTGPU_FINAL | AGENTGPU_RESULT) && decision.state == states_[kDone] &&
           decision.run == agent.run &&
           std::ranges::equal(script_.progress(agent.place).result(),
                              std::span(decision.values, decision.value_count));
  }

  static bool is_right_close(const Agent& agent, const Decision& decision) {
    return decision.status == AGENTGPU_APPLIED && decision.state == 0 && decision.run == agent.run;
  }

  // In words, for an event or an open.
  [[nodiscard]] std::string expectation(const Agent& agent) const {
    const Move& move = script_.move(agent.place);
    const std::string text =
        fmt::format("expected applied, run {}, state '{}'", agent.run, kStateNames[move.to]);
    if (move.to == kDone)
      return fmt::format("{}, values [{}]", text, fmt::join(script_.progress(agent.place).result(), ", "));
    if (move.copies == 0) return text + ", no call";
    return fmt::format("{}, call {}, count {}, step {}", text, agent.call, move.copies, move.step);
  }

 private:
  struct alignas(8) Shape {
    Name name;
    Name first_field;
    uint8_t field_count;
    bool answers_call;
  };

  Input open_at(Script::Place place, Agent& agent, Opening& opening) {
    const Progress& p = script_.progress(place);
    size_t count = 0;
    const auto set = [&](size_t first, std::initializer_list<int64_t> values) {
      for (const int64_t value : values) opening.vars[count++] = {vars_[first++], value};
    };
    set(0, {kCostMax, timers_.timeout_ms, timers_.timeout_ms, p.turns});
    if (timers_.deadline_ms != kEndless) set(4, {timers_.deadline_ms});
    if (p.steps > 0)
      set(5, {p.steps, p.steps, p.tool_calls, p.tokens, p.tokens * kTokenCost, p.messages, p.messages});

    Input input = agentgpu::open(keys_.write_next(opening.key), program_, {opening.vars.data(), count});
    input.flags = AGENTGPU_KEEP;
    agent = {.session = input.session, .place = place, .call = 1, .phase = Agent::kAwaitsOpen};
    return input;
  }

  Script script_;
  Keys keys_{0};
  Timers timers_;
  uint64_t random_ = kSeed;
  Name program_;
  std::array<Name, kStateNames.size()> states_{};
  std::array<Name, kVarNames.size()> vars_{};
  std::array<Shape, kEventShapes.size()> events_{};
  Fields named_fields_{};
};

}  // namespace agentgpu::bench

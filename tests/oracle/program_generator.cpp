#include "tests/oracle/program_generator.hpp"

#include <fmt/core.h>

#include <utility>
#include <vector>

#include "tests/oracle/expression_generator.hpp"
#include "tests/oracle/session.hpp"

namespace oracle {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kVarsMax = 96;
constexpr const char* kChainState = "counting_down";
constexpr const char* kChainVar = "hops";

// The lists overlap, and some names begin like a built-in or are one in another role.
Names var_names(size_t count) {
  Names names{"a",       "b",     "n",           "N",     "tokens",   "reply",
              "minimum", "agent", "event_count", "true_", "randomly", "x9"};
  while (names.size() < count) names.push_back(fmt::format("v{}", names.size()));
  return names;
}
Names field_names() { return {"a", "n", "tokens", "code", "size", "ok", "delay_ms", "x9", "index", "age"}; }
Names arg_names() { return {"a", "b", "tokens", "code", "step", "zone", "Mode", "x9", "pending", "count"}; }
Names event_names() {
  return {"reply", "failure", "result", "cancel", "tick", "approve", "tokens", "timeouts"};
}
Names live_names() { return {"idle", "asking", "acting", "waiting", "review", "reply", "S1", "rules"}; }
Names final_names() { return {"done", "failed", "gone", "final"}; }
Names effect_names() { return {"call_model", "run_tool", "ask", "acting"}; }
Names queue_names() { return {"tools", "people"}; }

class ProgramGenerator {
 public:
  explicit ProgramGenerator(Rng& rng) : rng_(rng) {}

  Program make(const std::string& name) {
    program_.name = name;
    choose_names();
    for (const std::string& var_name : vars_) program_.vars.push_back({var_name, random_value(rng_)});
    program_.start = has_chain_ && rng_.percent(30) ? kChainState : live_.front();

    global_timeout_ = rng_.percent(25);
    for (size_t i = 0; i < live_.size(); ++i) program_.states.push_back(live_state(i));
    if (has_chain_) program_.states.push_back(chain_state());
    add_global_rules();
    if (rng_.percent(45)) add_deadline();
    for (const std::string& state : finals_) {
      program_.states.push_back({.name = state, .final = true, .args = args()});
    }
    rng_.shuffle(program_.states);
    return program_;
  }

 private:
  Names some(Names names, int64_t fewest, int64_t most) {
    const size_t count = rng_.between(fewest, most);
    return rng_.sample(std::move(names), count);
  }

  size_t list_length() { return rng_.one_of({0, 1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 8}); }

  void choose_names() {
    const size_t var_count = rng_.percent(25)
                                 ? rng_.below(kVarsMax + 1)
                                 : rng_.one_of<size_t>({0, 1, 2, 3, 4, 5, 6, 8, 12, 64, kVarsMax});
    vars_ = rng_.sample(var_names(var_count), var_count);
    has_chain_ = var_count > 0 && rng_.percent(40);
    if (has_chain_) vars_[rng_.below(var_count)] = kChainVar;
    // With many vars, what one rule writes would seldom be read by another.
    busy_vars_ = rng_.sample(vars_, 8);

    for (const std::string& event : some(event_names(), 1, 6)) {
      program_.events.push_back({event, rng_.sample(field_names(), list_length())});
    }
    live_ = some(live_names(), 1, 7);
    finals_ = some(final_names(), 0, 3);
  }

  ExpressionGenerator expressions(const std::string& on = {}) {
    const Event* event = find_named(program_.events, on);
    return {rng_, rng_.percent(80) ? busy_vars_ : vars_, event != nullptr ? event->fields : Names{}};
  }

  std::vector<NamedExpression> args() {
    std::vector<NamedExpression> list;
    for (const std::string& name : rng_.sample(arg_names(), list_length())) {
      const bool plain = !vars_.empty() && rng_.percent(30);
      list.push_back({name, plain ? var(rng_.pick(busy_vars_)) : expressions().any()});
    }
    return list;
  }

  // Each var gets the next one's value, which only comes out right if all are read first.
  std::vector<NamedExpression> rotation(const std::string& on) {
    const Names cycle = rng_.percent(25) ? some(vars_, 2, 2 * kVarsMax) : some(busy_vars_, 2, 4);
    std::vector<NamedExpression> list;
    for (size_t i = 0; i < cycle.size(); ++i) {
      Expression value = var(cycle[(i + 1) % cycle.size()]);
      if (rng_.percent(20)) value = node(Op::kAdd, {value, expressions(on).any()});
      list.push_back({cycle[i], value});
    }
    rng_.shuffle(list);
    return list;
  }

  std::vector<NamedExpression> assignments(const std::string& on) {
    if (rng_.percent(15)) return rotation(on);
    std::vector<NamedExpression> list;
    for (const std::string& name : some(rng_.percent(80) ? busy_vars_ : vars_, 0, 4)) {
      const bool counts = rng_.percent(15);
      list.push_back({name, counts ? node(Op::kAdd, {var(name), literal(1)}) : expressions(on).any()});
    }
    return list;
  }

  std::string ending() { return finals_.empty() || rng_.percent(8) ? kFaulted : rng_.pick(finals_); }

  Rule rule(const std::string& on, bool guarded) {
    Rule made{.on = on, .set = assignments(on)};
    if (guarded) made.when = expressions(on).condition();
    if (rng_.percent(25)) return made;
    if (rng_.percent(guarded ? 10 : 3)) {
      made.target = ending();
    } else if (has_chain_ && rng_.percent(15)) {
      lead_into_chain(made);
    } else {
      made.target = rng_.pick(live_);
    }
    return made;
  }

  void add_rules(const std::string& on, std::vector<Rule>& rules) {
    const int guarded = rng_.one_of({0, 0, 0, 1, 1, 2, 3});
    for (int i = 0; i < guarded; ++i) rules.push_back(rule(on, true));
    if (guarded == 0 || rng_.percent(70)) rules.push_back(rule(on, false));
  }

  // Most lead to a later state, so that they don't go round until the session faults.
  Rule automatic_rule(size_t position) {
    Rule made{.when = expressions().rare_condition(), .set = assignments({}), .target = rng_.pick(live_)};
    if (rng_.percent(10)) {
      made.target = ending();
    } else if (position + 1 < live_.size() && rng_.percent(70)) {
      made.target = live_[position + 1 + rng_.below(live_.size() - position - 1)];
      if (rng_.percent(50)) made.when = expressions().condition();
      if (rng_.percent(15))
        made.when = node(Op::kGreater, {node(Op::kPending), literal(rng_.one_of({2, 256}))});
      if (rng_.percent(5)) made.when.reset();
    }
    return made;
  }

  // Stays until every copy is answered. The event of a state's first rule is the one to answer with.
  void add_join(State& state) {
    const std::string on = rng_.pick(program_.events).name;
    Rule last{.on = on, .set = assignments(on), .target = rng_.pick(live_)};
    last.when = node(Op::kEqual, {node(Op::kPending), literal(0)});
    if (rng_.percent(30)) {
      last.on.clear();
      last.set = assignments({});
    }
    state.rules.insert(state.rules.begin(), {.on = on, .set = assignments(on)});
    state.rules.insert(state.rules.begin() + (last.on.empty() ? 1 : 0), last);
  }

  void add_call(State& state) {
    state.call = rng_.pick(effect_names());
    state.args = args();
    if (rng_.percent(15)) state.queue = rng_.pick(queue_names());
    if (state.timeout && state.queue.empty()) state.timeout_from_delivery = rng_.percent(40);
    if (rng_.percent(50)) state.count = expressions().count();
    if (state.count && rng_.percent(80)) add_join(state);
  }

  State live_state(size_t position) {
    State state{.name = live_[position]};
    for (const Event& event : program_.events) {
      if (rng_.percent(70)) add_rules(event.name, state.rules);
    }
    if (rng_.percent(45)) state.timeout = expressions().duration();
    if (rng_.percent(state.timeout ? 50 : 5) || (state.timeout && !global_timeout_))
      add_rules(kTimeout, state.rules);
    for (int i = rng_.one_of({0, 0, 0, 1, 1, 2}); i > 0; --i) state.rules.push_back(automatic_rule(position));
    if (rng_.percent(40)) rng_.shuffle(state.rules);
    if (rng_.percent(75)) add_call(state);
    if (state.call.empty() && rng_.percent(60)) state.report = args();
    return state;
  }

  // Makes one automatic move for each of `hops`, and perhaps one more to leave.
  State chain_state() {
    const Expression hops = var(kChainVar);
    State state{.name = kChainState};
    state.rules.push_back({.when = node(Op::kGreater, {hops, literal(0)}),
                           .set = {{kChainVar, node(Op::kSubtract, {hops, literal(1)})}},
                           .target = kChainState});
    if (rng_.percent(40)) state.rules.push_back({.target = rng_.pick(live_)});
    for (const Event& event : program_.events) state.rules.push_back(rule(event.name, false));
    if (rng_.percent(50)) add_call(state);
    return state;
  }

  void lead_into_chain(Rule& rule) {
    std::erase_if(rule.set, [](const NamedExpression& entry) { return entry.name == kChainVar; });
    const int64_t fewest = rng_.percent(60) ? kMovesMax - 2 : 0;
    rule.set.push_back({kChainVar, node(Op::kAdd, {literal(fewest), node(Op::kRandom, {literal(4)})})});
    rule.target = kChainState;
  }

  void add_global_rules() {
    for (const Event& event : program_.events) {
      if (rng_.percent(30)) add_rules(event.name, program_.rules);
    }
    if (global_timeout_) add_rules(kTimeout, program_.rules);
    if (rng_.percent(40)) rng_.shuffle(program_.rules);
  }

  void add_deadline() {
    program_.deadline = expressions().duration();
    const bool global = rng_.percent(70);
    if (global) add_rules(kDeadline, program_.rules);
    if (!global || rng_.percent(40)) add_rules(kDeadline, program_.states.front().rules);
    // The first state's timer starts together with the deadline.
    std::optional<Expression>& timeout = program_.states.front().timeout;
    if (timeout && rng_.percent(40)) timeout = program_.deadline;
  }

  Rng& rng_;
  Program program_;
  Names vars_;
  Names busy_vars_;
  Names live_;
  Names finals_;
  bool has_chain_ = false;
  bool global_timeout_ = false;
};

}  // namespace

Program random_program(Rng& rng, const std::string& name) { return ProgramGenerator(rng).make(name); }

std::vector<Program> sample_programs() {
  std::vector<Program> programs;
  // Between them these have all that tests/device/rules/samples_test.cpp asks for. Their routines are short,
  // which saves build time, and lets the CPU engine step their events directly.
  for (const uint64_t seed : {150, 357, 415, 427, 486, 604, 694, 642}) {
    Rng rng(seed);
    programs.push_back(random_program(rng, fmt::format("sample_{}", seed)));
  }
  // No random program that has vars leaves them all alone.
  for (Rule& rule : programs.back().rules) rule.set.clear();
  for (State& state : programs.back().states) {
    for (Rule& rule : state.rules) rule.set.clear();
  }
  return programs;
}

Program random_revision(Rng& rng, Program program) {
  // Every revision gains an event, which running sessions must go on refusing.
  const std::string event = fmt::format("added_{}", program.events.size());
  program.events.insert(program.events.begin(), {event, {"code"}});
  program.rules.push_back({.on = event, .when = field("code"), .target = program.start});

  if (!program.vars.empty()) {
    const size_t changed = rng.below(program.vars.size());
    program.vars[changed].value = random_value(rng);
  }
  if (rng.percent(30)) rng.shuffle(program.vars);
  if (rng.percent(30)) rng.shuffle(program.states);
  for (Event& declared : program.events) {
    if (rng.percent(20)) rng.shuffle(declared.fields);
  }
  return program;
}

}  // namespace oracle

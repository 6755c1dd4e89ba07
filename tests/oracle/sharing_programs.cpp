// Each starts as an ordinary random program, so that it has calls, joins and timers like any other.
#include "tests/oracle/sharing_programs.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <string>

#include "tests/oracle/expression_generator.hpp"
#include "tests/oracle/program_generator.hpp"

namespace oracle {
namespace {

constexpr size_t kOrdinaryVarsMax = 30;  // Six needs add 18, which makes the most that a claim can have.

class RoleGenerator {
 public:
  RoleGenerator(Rng& rng, const std::string& name) : rng_(rng) {
    do {
      program_ = random_program(rng, name);
    } while (program_.vars.size() > kOrdinaryVarsMax);
    program_.deadline.reset();
    for (State& state : program_.states) state.queue.clear();
    drop_rules([](const Rule& rule) { return rule.on == kDeadline; });
  }

  Program amount() {
    program_.shares = true;
    program_.vars.push_back({"total", 12});
    program_.vars.push_back({"seats", 3});
    if (rng_.percent(80)) drop_endings();
    // No claim is granted before some rule has made an offer, so a state of its own makes the first.
    program_.states.push_back({.name = "offering", .rules = {{.set = offer(), .target = program_.start}}});
    program_.start = "offering";
    for (Rule* rule : rules()) {
      if (rule->on.empty() || rng_.percent(50)) continue;
      for (const NamedExpression& entry : offer()) {
        if (rng_.percent(70)) rule->set.push_back(entry);
      }
      if (rng_.percent(40)) rule->set.push_back({rng_.one_of({"total", "seats"}), small(rule->on, 15)});
    }
    add_wakes([this] { return offer(); });
    return program_;
  }

  Program claim() {
    for (int64_t n = rng_.one_of({1, 2, 3, 3, 6}); n > 0; --n) {
      Need need{fmt::format("amount_{}", n), fmt::format("size_{}", n), fmt::format("used_{}", n)};
      program_.vars.push_back({need.amount, 0});
      program_.vars.push_back({need.used, rng_.percent(10) ? 1 : 0});
      if (program_.needs.empty() || rng_.percent(80)) {
        program_.vars.push_back({need.size, 1});
      } else {
        need.size = program_.needs.back().size;
      }
      program_.needs.push_back(need);
    }
    if (rng_.percent(50)) drop_endings();
    for (Rule* rule : rules()) {
      if (rng_.percent(rule->on.empty() ? 90 : 40)) continue;
      for (const NamedExpression& entry : charge(rule->on)) rule->set.push_back(entry);
    }
    add_wakes([this] { return charge(kWake); });
    return program_;
  }

 private:
  std::vector<Rule*> rules() {
    std::vector<Rule*> all;
    for (State& state : program_.states) {
      for (Rule& rule : state.rules) all.push_back(&rule);
    }
    for (Rule& rule : program_.rules) all.push_back(&rule);
    return all;
  }

  template <typename Predicate>
  void drop_rules(Predicate is_dropped) {
    for (State& state : program_.states) std::erase_if(state.rules, is_dropped);
    std::erase_if(program_.rules, is_dropped);
  }

  // Otherwise few would live long enough for a line to form.
  void drop_endings() {
    drop_rules([this](const Rule& rule) {
      const State* target = find_named(program_.states, rule.target);
      return rule.target == kFaulted || (target != nullptr && target->final);
    });
    program_.rules.push_back({.on = kTimeout});
  }

  // They read the built-in vars and a few others, but none that names an amount.
  ExpressionGenerator expressions(const std::string& on = {}) {
    std::vector<std::string> names;
    for (const auto& list :
         {settable_built_ins(program_), kept_built_ins(program_), rng_.sample(program_.vars, 3)}) {
      for (const NamedValue& declared : list) {
        if (!declared.name.starts_with("amount_")) names.push_back(declared.name);
      }
    }
    const Event* event = find_named(program_.events, on);
    return {rng_, names, event != nullptr ? event->fields : std::vector<std::string>{}};
  }

  Expression small(const std::string& on, int64_t mask) {
    return node(Op::kBitAnd, {expressions(on).any(), literal(mask)});
  }

  std::vector<NamedExpression> offer() {
    const auto either = [this](const Expression& usual) {
      if (rng_.percent(80)) return usual;
      return rng_.one_of({small({}, 15), small({}, 3), expressions().any(), literal(kMax)});
    };
    std::vector<NamedExpression> list{{"free", either(node(Op::kSubtract, {var("total"), var("held")}))},
                                      {"places", either(node(Op::kSubtract, {var("seats"), var("holders")}))},
                                      {"most", either(rng_.percent(50) ? var("total") : literal(kMax))}};
    if (rng_.percent(50)) {
      list.push_back({"spent", node(Op::kAdd, {var("spent"), var("used")})});
      list.push_back({"used", literal(0)});
    }
    return list;
  }

  std::vector<NamedExpression> charge(const std::string& on) {
    std::vector<NamedExpression> list;
    for (const Need& need : program_.needs) {
      if (rng_.percent(60)) continue;
      list.push_back({need.used, rng_.percent(10) ? expressions(on).any()
                                                  : node(Op::kSubtract, {small(on, 7), literal(2)})});
    }
    if (rng_.percent(25))
      list.push_back({"released", rng_.one_of({var("granted"), literal(0), small(on, 2)})});
    return list;
  }

  // Some states also get a report or an automatic rule that reads the built-in vars.
  template <typename Assignments>
  void add_wakes(Assignments assignments) {
    std::vector<std::string> targets{""};
    for (const State& state : program_.states) {
      if (!state.final) targets.push_back(state.name);
    }
    const auto wake = [&](bool is_guarded) {
      Rule rule{.on = kWake, .set = assignments(), .target = rng_.percent(50) ? "" : rng_.pick(targets)};
      if (is_guarded) rule.when = expressions().condition();
      return rule;
    };
    for (State& state : program_.states) {
      if (state.final) continue;
      if (rng_.percent(25)) state.rules.push_back(wake(true));
      if (rng_.percent(20))
        state.rules.push_back({.when = expressions().rare_condition(), .target = program_.start});
      if (!state.call.empty() || rng_.percent(30)) continue;
      state.report.clear();
      for (const auto& list : {kept_built_ins(program_), rng_.sample(settable_built_ins(program_), 3)}) {
        for (const NamedValue& built_in : list) state.report.push_back({built_in.name, var(built_in.name)});
      }
    }
    program_.rules.push_back(wake(true));
    if (rng_.percent(90)) program_.rules.push_back(wake(false));
  }

  Rng& rng_;
  Program program_;
};

}  // namespace

std::vector<Program> random_sharing_programs(Rng& rng, int count) {
  std::vector<Program> programs;
  programs.reserve(2 * static_cast<size_t>(count));
  for (int i = 0; i < count; ++i) programs.push_back(RoleGenerator(rng, fmt::format("well_{}", i)).amount());
  for (int i = 0; i < count; ++i) programs.push_back(RoleGenerator(rng, fmt::format("pail_{}", i)).claim());
  return programs;
}

std::vector<Program> sharing_samples() {
  // These are short, and tests/device/rules/samples_test.cpp checks that they get somewhere.
  Rng for_amount(1);
  Rng for_claim(2);
  return {RoleGenerator(for_amount, "sample_amount").amount(),
          RoleGenerator(for_claim, "sample_claim").claim()};
}

}  // namespace oracle

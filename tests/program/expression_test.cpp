// Compiled expressions and their values.
#include <fmt/core.h>
#include <xxhash.h>

#include <random>

#include "tests/program/machine.hpp"

namespace agentgpu::program::test {
namespace {

int64_t value_of(const std::string& text) {
  Machine machine(with_expression(text));
  machine.run(machine.on());
  return machine.vars[2];
}

// Without the instruction that ends the rule.
uint32_t cost_of(const std::string& body) {
  const Machine machine(with_rule(body));
  return machine.length(machine.on()) - (body.starts_with("when") ? 2 : 1);
}

int64_t drawn(int64_t bound, const std::string& place) {
  return compute(Op::kRandom, bound, static_cast<int64_t>(XXH3_64bits(place.data(), place.size())));
}

// Makes an expression's text together with the value that it must have.
class Generator {
 public:
  struct Sample {
    std::string text;
    int64_t value;
  };
  static constexpr size_t kVars = 5;

  explicit Generator(uint32_t seed) : random_(seed) {
    for (int64_t& value : vars_) value = number();
  }

  [[nodiscard]] const std::array<int64_t, kVars>& vars() const { return vars_; }
  size_t below(size_t bound) { return random_() % bound; }

  Sample expression(size_t depth) {
    if (depth == 0) return leaf();
    const size_t shape = below(10);
    const Sample a = expression(below(depth));
    if (shape == 0) return {"!" + a.text, static_cast<int64_t>(a.value == 0)};
    if (shape == 1) return {"-" + a.text, arithmetic::subtract(0, a.value)};
    const Sample b = expression(below(depth));
    if (shape > 3) return binary(a, b);
    const Sample c = expression(below(depth));
    return {fmt::format("({} ? {} : {})", a.text, b.text, c.text), a.value != 0 ? b.value : c.value};
  }

 private:
  int64_t number() {
    constexpr auto kNumbers = std::to_array<int64_t>({0, 0, 0, 1, 1, -1, 2, 7, 63, 64, INT64_MAX, INT64_MIN});
    return kNumbers[below(kNumbers.size())];
  }

  Sample leaf() {
    if (const size_t var = below(kVars + 3); var < kVars) return {fmt::format("v{}", var), vars_[var]};
    const int64_t value = number();
    return {std::to_string(value), value};
  }

  Sample binary(const Sample& a, const Sample& b) {
    static constexpr auto kForms = std::to_array<std::pair<std::string_view, Op>>({
        {"({0} + {1})", Op::kAdd},         {"({0} - {1})", Op::kSubtract},   {"({0} * {1})", Op::kMultiply},
        {"({0} / {1})", Op::kDivide},      {"({0} % {1})", Op::kRemainder},  {"({0} << {1})", Op::kShiftLeft},
        {"({0} >> {1})", Op::kShiftRight}, {"({0} < {1})", Op::kLess},       {"({1} > {0})", Op::kLess},
        {"({0} <= {1})", Op::kLessEqual},  {"({1} >= {0})", Op::kLessEqual}, {"({0} == {1})", Op::kEqual},
        {"({0} != {1})", Op::kNotEqual},   {"({0} & {1})", Op::kBitAnd},     {"({0} ^ {1})", Op::kBitXor},
        {"({0} | {1})", Op::kBitOr},       {"({0} && {1})", Op::kAnd},       {"({0} || {1})", Op::kOr},
        {"min({0}, {1})", Op::kMin},       {"max({0}, {1})", Op::kMax},
    });
    const auto& [form, op] = kForms[below(kForms.size())];
    return {fmt::format(fmt::runtime(form), a.text, b.text), compute(op, a.value, b.value)};
  }

  std::mt19937 random_;
  std::array<int64_t, kVars> vars_{};
};

}  // namespace

TEST_CASE("operators bind and group as in C") {
  CHECK(value_of("1 + a * 2") == 15);
  CHECK(value_of("a - 2 - 1") == 4);
  CHECK(value_of("100 / a / 2") == 7);
  CHECK(value_of("1 << a - 5") == 4);
  CHECK(value_of("a < 1 << 3") == 1);
  CHECK(value_of("1 == a > 2") == 1);
  CHECK(value_of("a & 4 == 4") == 1);
  CHECK(value_of("1 ^ a & 2") == 3);
  CHECK(value_of("1 | a ^ 1") == 7);
  CHECK(value_of("0 && a | 1") == 0);
  CHECK(value_of("a || b && c") == 1);
  CHECK(value_of("c || a ? 5 : 6") == 5);
  CHECK(value_of("a ? 1 : c ? 2 : 3") == 1);
  CHECK(value_of("a ? c ? 1 : 2 : 3") == 2);
  CHECK(value_of("!c + -b") == 4);
  CHECK(value_of("a--b") == 4);
  CHECK(value_of("true + true\n\t+ false") == 2);
}

TEST_CASE("no expression can fail") {
  CHECK(value_of("9223372036854775807 + a - a") == INT64_MAX - 7);
  CHECK(value_of("-9223372036854775808") == INT64_MIN);
  CHECK(value_of("- -9223372036854775808") == INT64_MAX);
  CHECK(value_of("-9223372036854775808 / -1") == INT64_MAX);
  CHECK(value_of("a / c + a % c + 1 / 0") == 0);
  CHECK(value_of("-a / 2") == -3);
  CHECK(value_of("b << 1_000") == INT64_MIN);
  CHECK(value_of("b >> 99") == -1);
  CHECK(value_of("random(b) + random(0)") == 0);
}

TEST_CASE("seeded random guards and assignments give what their text says") {
  for (uint32_t seed = 0; seed < 5000; ++seed) {
    Generator generator(seed);
    std::vector<int64_t> before(generator.vars().begin(), generator.vars().end());
    std::vector<int64_t> after = before;
    const auto guard = generator.expression(generator.below(7));
    std::string vars;
    std::string set;
    for (size_t var = 0; var < before.size(); ++var) {
      vars += fmt::format("v{} = {}\n", var, before[var]);
      if (generator.below(5) == 0) continue;
      const auto right = generator.expression(generator.below(6));
      set += fmt::format("set.v{} = '{}'\n", var, right.text);
      after[var] = right.value;
    }
    const std::string text = fmt::format(
        "name = 'p'\nstart = 's'\nevents.go = []\n[vars]\n{}[[states.s.rules]]\non = 'go'\nwhen = '{}'\n"
        "goto = 's'\n[[states.s.rules]]\non = 'go'\n{}",
        vars, guard.text, set);
    INFO("seed ", seed, "\n", text);
    Machine machine(text);
    REQUIRE(machine.run(machine.on()).op == (guard.value != 0 ? Op::kGoto : Op::kStay));
    REQUIRE(machine.vars == (guard.value != 0 ? before : after));
  }
}

TEST_CASE("assignments take no more instructions than their operators") {
  CHECK(cost_of("set.c = '2 * (3 + 4) << min(1, 2)'") == 1);
  CHECK(cost_of("set.a = 'a + event.tokens'") == 1);
  CHECK(cost_of("set.a = 'a * 1 + 0'") == 0);
  CHECK(cost_of("set.a = 'a * 2 + a'") == 2);
  CHECK(cost_of("set.a = '!(b < c)'") == 1);
  CHECK(cost_of("set.a = 'b ? c : a'") == 1);
  CHECK(cost_of("set.a = 'b < c ? a : 5'") == 2);
  CHECK(cost_of("set.a = 'b == c ? a + 1 : 0'") == 3);
  CHECK(cost_of("set.a = 'b ? c : 0'") == 1);
  CHECK(cost_of("set.a = '(b != 0) + a'") == 1);
}

TEST_CASE("only a real cycle in a set costs a temporary") {
  CHECK(cost_of("set = { a = 1, b = 'a', c = 'b' }") == 3);
  CHECK(cost_of("set = { a = 'b', b = 'a' }") == 3);
  CHECK(cost_of("set = { a = 'b', b = 'c', c = 'a' }") == 4);
  CHECK(cost_of("set = { a = 0, b = 'c + a', c = 'b' }") == 4);
}

TEST_CASE("each part of a guard is one instruction") {
  CHECK(cost_of("when = 'a >= b'") == 1);
  CHECK(cost_of("when = '!event.cost'") == 1);
  CHECK(cost_of("when = 'a > 0 && b && !(c == 4) && true'") == 3);
  CHECK(cost_of("when = '!(a < 3 || b)'") == 2);
}

TEST_CASE("random is salted by its place and its position there") {
  Machine machine("deadline = 'random(1000003)'\n" + kHead + R"toml(call = "work"
count = "random(200)"
timeout = "random(1000003)"
args = { x = "0 * random(5) + random(random(1000003))" }
[[states.s.rules]]
on = "go"
set = { c = "random(1000003)" }
[[rules]]
on = "timeout"
[[rules]]
on = "deadline"
)toml");
  machine.run(machine.program.open);
  machine.run(machine.on());
  machine.run(machine.program.states[0].enter);
  CHECK(machine.frame[bytecode::kDeadlineMs] == drawn(1000003, "deadline 0"));
  CHECK(machine.frame[bytecode::kPending] == drawn(200, "count 0"));
  CHECK(machine.frame[bytecode::kTimeoutMs] == drawn(1000003, "timeout 0"));
  CHECK(machine.frame[bytecode::kFirstArg] == drawn(drawn(1000003, "args.x 2"), "args.x 1"));
  CHECK(machine.vars[2] == drawn(1000003, "set.c 0"));
}

TEST_CASE("a guard's salt counts all rules before it, also those that never match") {
  Machine machine(with_rule("when = false") + R"toml([[states.s.rules]]
when = false
goto = "t"
[[states.s.rules]]
when = "random(1000003) == a"
goto = "t"
[states.t]
[[rules]]
on = "go"
when = "random(1000003) == a"
)toml");
  machine.vars[0] = drawn(1000003, "when.1 0");
  CHECK(machine.run(machine.on(0)).op == Op::kStay);
  CHECK(machine.run(machine.on(1)).op == Op::kNoMatch);
  machine.vars[0] = drawn(1000003, "when.0 0");
  CHECK(machine.run(machine.on(1)).op == Op::kStay);
  machine.vars[0] = drawn(1000003, "auto.1 0");
  CHECK(machine.run(machine.program.states[0].stay).op == Op::kGoto);
}

}  // namespace agentgpu::program::test

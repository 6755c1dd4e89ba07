// The limits on one program.
#include <algorithm>

#include "program/toml_limits.hpp"
#include "tests/program/machine.hpp"

namespace agentgpu::program::test {
namespace {

using Text = const std::string&;
const std::string kStart = "name = 'p'\nstart = 's0'\n[states.s0]\n";

// `head` and then `limit` lines compile, and one more line is refused.
void check_limit(Text head, size_t limit, const auto& line) {
  CHECK_NOTHROW(compile(head + numbered(limit, line), ""));
  const std::string text = head + numbered(limit + 1, line);
  check_refused(text, static_cast<uint32_t>(std::ranges::count(text, '\n')), "the limit is");
}

int64_t value_of(Text expression) {
  Machine machine(with_expression(expression));
  machine.run(machine.on());
  return machine.vars[2];
}

std::string all_events() {
  return "name = 'p'\nstart = 's0'\nvars.n = 0\n" +
         numbered(limits::kEvents, [](Text i) { return "events.e" + i + " = []\n"; });
}

}  // namespace

TEST_CASE("each count can reach its limit and no more") {
  check_limit(kStart + "[vars]\n", limits::kVars, [](Text i) { return "v" + i + " = 0\n"; });
  check_limit(kStart + "[events]\n", limits::kEvents, [](Text i) { return "e" + i + " = []\n"; });
  check_limit("name = 'p'\nstart = 's0'\n", limits::kStates, [](Text i) { return "[states.s" + i + "]\n"; });
  check_limit(kStart + "call = 'f'\n", limits::kArgs, [](Text i) { return "args.a" + i + " = 0\n"; });
  check_limit(kStart, limits::kArgs, [](Text i) { return "report.a" + i + " = 0\n"; });
}

TEST_CASE("fields, names and the text itself have limits") {
  const auto fields = [](size_t count) {
    return "events.e = [" + numbered(count, [](Text i) { return "'f" + i + "',"; }) + "]\n" + kStart;
  };
  CHECK_NOTHROW(compile(fields(limits::kFields), ""));
  check_refused(fields(limits::kFields + 1), 1, "the limit is 8");

  CHECK_NOTHROW(compile(kStart + "call = '" + repeat("x", limits::kNameBytes) + "'", ""));
  check_refused(kStart + "call = '" + repeat("x", limits::kNameBytes + 1) + "'", 4, "the limit is 63");

  const std::string largest = kStart + std::string(limits::kProgramBytes - kStart.size(), '#');
  CHECK_NOTHROW(compile(largest, ""));
  check_refused(largest + "#", 1, "the limit is 1048576");
}

TEST_CASE("the most rules fit, in the wordiest layout") {
  const std::string rule = "[[states.s.rules]]\non = 'go'\n[states.s.rules.set]\na = 1\n";
  const std::string most = kHead + repeat(rule, limits::kRules);
  CHECK_NOTHROW(compile(most, ""));
  check_refused(most + "[[rules]]\non = 'go'", 10 + 4 * limits::kRules, "too many rules");
}

TEST_CASE("long chains are not nesting") {
  CHECK(value_of(repeat("a + ", 199) + "a") == 1400);
  CHECK(value_of(repeat("a * b + ", 5000) + "0") == -105'000);
  CHECK(value_of(repeat("1+", 500'000) + "1") == 500'001);
  CHECK(value_of(numbered(1000, [](Text i) { return "a == " + i + " ? 1" + i + " : "; }) + "b") == 17);
  Machine guarded(with_rule("when = '" + repeat("a && ", 10'000) + "c'"));
  CHECK(guarded.run(guarded.on()).op == Op::kNoMatch);
}

TEST_CASE("nesting can reach its limit in any shape") {
  const auto nest = [](Text open, Text close, size_t depth) {
    return repeat(open, depth) + "a" + repeat(close, depth);
  };
  const size_t most = limits::kExpressionDepth;
  CHECK(value_of(nest("a * a - (", ")", most)) == 7);
  CHECK(value_of(nest("a*a || a*a && a*a | a*a ^ a*a & a*a == a*a < a*a << a*a + a*a * (", ")", most)) == 1);
  CHECK(value_of(nest("(", " ? a + a : b + b)", most - 1)) == 14);
  for (const size_t depth : {most + 1, size_t{100'000}}) {
    check_refused(with_expression(nest("(", ")", depth)), 12, "levels of nesting");
    check_refused(with_expression(nest("!", "", depth)), 12, "levels of nesting");
    check_refused(with_expression(nest("min(a,", ")", depth)), 12, "levels of nesting");
    check_refused(with_expression(nest("a?", ":a", depth)), 12, "levels of nesting");
  }
}

TEST_CASE("a routine's length has a limit") {
  CHECK(value_of(repeat("a+", limits::kRoutineWords - 1) + "a") == int64_t{7} * limits::kRoutineWords);
  check_refused(with_expression(repeat("a+", limits::kRoutineWords) + "a"), 10, "too long");
  check_refused(with_expression(repeat("a+", 500'000) + "a"), 12, "too long");
  check_refused(with_expression(repeat("a?b:", 250'000) + "a"), 12, "too long");
}

TEST_CASE("TOML that would be deep or slow to read is refused") {
  check_refused(repeat("a.", 400'000) + "a = 1", 1, "more than 16 parts");
  check_refused("\n[" + repeat("'a'.", 200'000) + "a]", 2, "more than 16 parts");
  check_refused("x = { y = \"\"\"\n\\\"\"\"\"\", " + repeat("a.", 400'000) + "a = 1 }", 2,
                "more than 16 parts");
  check_refused("x = " + repeat("{a=", 200'000), 1, "not valid TOML");
  check_refused("x = " + repeat("[", 60'000), 1, "not valid TOML");
  check_refused(numbered(70'000, [](Text i) { return "t" + i + ".a=1\n"; }), kTableMarks + 1,
                "too many tables");
  CHECK_NOTHROW(compile(kStart + "call = '" + repeat(".", 40) + "' #" + repeat(".[", 100'000), ""));
}

TEST_CASE("the most states and events share their global rules") {
  const std::string global = numbered(limits::kEvents, [](Text i) {
    return numbered(12,
                    [&](Text j) { return "[[rules]]\non = 'e" + i + "'\nwhen = 'n == " + j + i + "'\n"; });
  });
  const std::string states = numbered(limits::kStates, [](Text i) {
    return "[[states.s" + i + ".rules]]\non = 'e0'\nwhen = 'n'\ngoto = 's" + i + "'\n";
  });
  const Program program = compile(all_events() + global + states, "");
  CHECK(program.states[0].on.back() == program.states[1023].on.back());
  CHECK(program.routines.size() < size_t{2} * limits::kStates);
}

TEST_CASE("a short text can't make unbounded code") {
  const std::string global = "[[rules]]\non = 'e0'\nset.n = '" + repeat("n+", 16'000) + "n'\n";
  const std::string states = numbered(
      limits::kStates, [](Text i) { return "[[states.s" + i + ".rules]]\non = 'e0'\nwhen = 'n'\n"; });
  CHECK_THROWS_WITH_AS(compile(all_events() + global + states, ""), doctest::Contains("16 MiB of code"),
                       Error);
}

}  // namespace agentgpu::program::test

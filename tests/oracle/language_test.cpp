// The oracle's expressions, and the text that it prints for programs.
#include <doctest/doctest.h>

#include <string>

#include "tests/oracle/program.hpp"
#include "tests/oracle/program_generator.hpp"
#include "tests/oracle/reader.hpp"

namespace oracle {
namespace {

int64_t value_of(const Expression& expression) {
  const Values none;
  OpCounts evaluated{};
  return evaluate(expression, "set.a", {.vars = none, .fields = none, .key = "k", .history = 7}, evaluated);
}

struct Sum {
  int64_t a;
  Op op;
  int64_t b;
  int64_t expected;
};

TEST_CASE("no operator fails or wraps") {
  const std::vector<Sum> sums{
      {kMax, Op::kAdd, 1, kMax},
      {kMin, Op::kAdd, -1, kMin},
      {kMin, Op::kAdd, kMax, -1},
      {0, Op::kSubtract, kMin, kMax},
      {-1, Op::kSubtract, kMin, kMax},
      {-2, Op::kSubtract, kMax, kMin},
      {kMin, Op::kMultiply, -1, kMax},
      {kMax, Op::kMultiply, -2, kMin},
      {-3, Op::kMultiply, 4, -12},
      {kMin, Op::kDivide, -1, kMax},
      {-7, Op::kDivide, 2, -3},
      {7, Op::kDivide, 0, 0},
      {kMin, Op::kRemainder, -1, 0},
      {-7, Op::kRemainder, 2, -1},
      {7, Op::kRemainder, -2, 1},
      {7, Op::kRemainder, 0, 0},
      {1, Op::kShiftLeft, 63, kMax},
      {-1, Op::kShiftLeft, 64, kMin},
      {0, Op::kShiftLeft, kMax, 0},
      {-3, Op::kShiftLeft, 2, -12},
      {5, Op::kShiftLeft, -1, 5},
      {-7, Op::kShiftRight, 1, -4},
      {kMin, Op::kShiftRight, 200, -1},
      {kMax, Op::kShiftRight, 62, 1},
      {5, Op::kShiftRight, kMin, 5},
      {kMin, Op::kLess, kMax, 1},
      {2, Op::kLess, 2, 0},
      {2, Op::kLessEqual, 2, 1},
      {2, Op::kGreater, 2, 0},
      {3, Op::kGreater, -3, 1},
      {2, Op::kGreaterEqual, 2, 1},
      {kMin, Op::kEqual, 0, 0},
      {kMin, Op::kNotEqual, 0, 1},
      {-2, Op::kBitAnd, 7, 6},
      {-1, Op::kBitXor, kMax, kMin},
      {6, Op::kBitOr, 3, 7},
      {2, Op::kAnd, 4, 1},
      {2, Op::kAnd, 0, 0},
      {0, Op::kOr, kMin, 1},
      {-1, Op::kMinimum, 1, -1},
      {-1, Op::kMaximum, 1, 1},
  };
  for (const Sum& sum : sums) {
    const Expression expression = node(sum.op, {literal(sum.a), literal(sum.b)});
    INFO(to_text(expression));
    CHECK(value_of(expression) == sum.expected);
  }
  CHECK(value_of(node(Op::kNegate, {literal(kMin)})) == kMax);
  CHECK(value_of(node(Op::kNot, {literal(-5)})) == 0);
  CHECK(value_of(node(Op::kConditional, {literal(-5), literal(1), literal(2)})) == 1);
}

// The numbers in these tests come from the formula, worked out apart from this code.
TEST_CASE("random tokens are numbered in the order of the text, taken or not") {
  const Expression draw = node(Op::kRandom, {literal(1'000'000)});
  CHECK(value_of(node(Op::kRandom, {draw})) == 785091);
  CHECK(value_of(node(Op::kConditional, {literal(0), draw, draw})) == 873764);
  CHECK(value_of(node(Op::kRandom, {literal(0)})) == 0);
  CHECK(value_of(node(Op::kRandom, {literal(kMin)})) == 0);
}

TEST_CASE("only the parentheses that C needs are printed") {
  const Expression a = var("a");
  const Expression b = var("b");
  const Expression difference = node(Op::kSubtract, {a, b});
  const Expression choice = node(Op::kConditional, {a, b, a});
  CHECK(to_text(node(Op::kSubtract, {difference, difference})) == "a - b - (a - b)");
  CHECK(to_text(node(Op::kMultiply, {difference, node(Op::kNot, {a})})) == "(a - b) * !a");
  CHECK(to_text(node(Op::kShiftLeft, {difference, difference})) == "a - b << a - b");
  CHECK(to_text(node(Op::kBitAnd, {a, node(Op::kEqual, {a, b})})) == "a & a == b");
  CHECK(to_text(node(Op::kEqual, {node(Op::kBitAnd, {a, b}), b})) == "(a & b) == b");
  CHECK(to_text(node(Op::kConditional, {choice, choice, choice})) == "(a ? b : a) ? a ? b : a : a ? b : a");
  CHECK(to_text(node(Op::kMinimum, {choice, field("n")})) == "min(a ? b : a, event.n)");
  CHECK(to_text(node(Op::kNegate, {difference})) == "-(a - b)");
  CHECK(to_text(node(Op::kNegate, {literal(kMin)})) == "- -9223372036854775808");
}

TEST_CASE("a program prints as TOML, spelled by the seed") {
  const Program program{.name = "p",
                        .start = "s",
                        .deadline = literal(5000),
                        .vars = {{"a", -1}},
                        .events = {{"e", {"x", "y"}}},
                        .states = {{.name = "s",
                                    .call = "f",
                                    .count = var("a"),
                                    .args = {{"n", literal(1)}, {"m", node(Op::kAge)}},
                                    .rules = {{.on = "e", .when = field("x"), .set = {{"a", field("y")}}}}}},
                        .rules = {{.on = kDeadline, .target = kFaulted}}};
  CHECK(to_toml(program) == R"(name = "p"
start = "s"
deadline = 5000

[vars]
a = -1

[events]
e = ["x", "y"]

[states.s]
call = "f"
count = "a"
args = { n = 1, m = "age" }

[[states.s.rules]]
on = "e"
when = "event.x"
set = { a = "event.y" }

[[rules]]
on = "deadline"
goto = "faulted"
)");
  CHECK(to_toml(program, 1) != to_toml(program, 2));
}

TEST_CASE("a printed program reads back as it was, however it is spelled") {
  // Only quotes tell a negative number from a negation.
  const auto plain = [](const Program& program) {
    std::string text = to_toml(program);
    std::erase(text, '"');
    return text;
  };
  Rng rng(1);
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const Program program = random_program(rng, "p");
    REQUIRE(plain(read_program(to_toml(program, seed))) == plain(program));
  }
  CHECK(read_expression("1_000 - -a") == node(Op::kSubtract, {literal(1000), node(Op::kNegate, {var("a")})}));
  CHECK_THROWS_WITH(read_expression("min(1 2)"), "expected , at '2)'");
  CHECK_THROWS_WITH(read_expression("1 2"), "expected the end at '2'");
}

}  // namespace
}  // namespace oracle

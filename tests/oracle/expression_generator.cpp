#include "tests/oracle/expression_generator.hpp"

#include <utility>

namespace oracle {
namespace {

Op op_between(Rng& rng, Op first, Op last) {
  return static_cast<Op>(rng.between(static_cast<int64_t>(first), static_cast<int64_t>(last)));
}

Op any_operator(Rng& rng) {
  // Truth values hide what is under them, so operators that keep more of it get a second chance.
  if (rng.percent(65)) return op_between(rng, Op::kNot, Op::kConditional);
  return rng.one_of({Op::kAdd, Op::kAdd, Op::kSubtract, Op::kBitXor, Op::kRandom, Op::kConditional});
}

size_t arity(Op op) {
  if (op == Op::kConditional) return 3;
  return op <= Op::kRandom ? 1 : 2;
}

}  // namespace

int64_t random_value(Rng& rng) {
  if (rng.percent(55)) return rng.between(-3, 9);
  if (rng.percent(25)) return rng.between(-70, 300);
  if (rng.percent(25)) return rng.one_of({kMin, kMin + 1, kMax, kMax - 1, int64_t{-1}});
  if (rng.percent(50)) {
    // 3037000499 is the largest value whose square fits.
    const auto edge =
        rng.one_of<int64_t>({64, 1 << 15, 1 << 16, int64_t{1} << 31, 3'037'000'499, int64_t{1} << 32,
                             int64_t{1} << 47, int64_t{1} << 48, int64_t{1} << 62});
    const int64_t near = edge + rng.between(-1, 1);
    return rng.percent(50) ? near : -near;
  }
  const auto bits = static_cast<int64_t>(rng.bits());
  return bits >> rng.between(0, 40);
}

ExpressionGenerator::ExpressionGenerator(Rng& rng, std::vector<std::string> vars,
                                         std::vector<std::string> fields)
    : rng_(rng), vars_(std::move(vars)), fields_(std::move(fields)) {}

Expression ExpressionGenerator::any() {
  if (rng_.percent(3)) return spine(rng_.between(5, 14));
  return tree(rng_.one_of({0, 1, 1, 1, 2, 2, 3, 4}));
}

Expression ExpressionGenerator::condition() {
  if (rng_.percent(25)) return any();
  if (rng_.percent(25)) {
    const Op connective = rng_.one_of({Op::kAnd, Op::kOr});
    return node(connective, {condition(), condition()});
  }
  if (rng_.percent(10)) return node(Op::kNot, {condition()});
  const Op comparison = op_between(rng_, Op::kLess, Op::kNotEqual);
  return node(comparison, {tree(1), tree(1)});
}

Expression ExpressionGenerator::rare_condition() {
  if (rng_.percent(40)) return node(Op::kEqual, {reduced(Op::kBitAnd, 7), literal(rng_.between(2, 6))});
  return node(Op::kAnd, {condition(), node(Op::kNot, {node(Op::kRandom, {literal(rng_.between(2, 8))})})});
}

Expression ExpressionGenerator::count() {
  if (rng_.percent(35)) return literal(rng_.between(1, 5));
  if (rng_.percent(35)) return node(Op::kAdd, {reduced(Op::kRemainder, 4), literal(2)});
  if (rng_.percent(30)) return node(Op::kSubtract, {node(Op::kRandom, {literal(9)}), literal(2)});
  if (rng_.percent(35)) return literal(rng_.one_of({-1, 0, 32, 33, 63, 64, 65, 129, 255, 256, 256, 257}));
  if (rng_.percent(50)) return node(Op::kAdd, {literal(254), node(Op::kRandom, {literal(4)})});
  return any();
}

Expression ExpressionGenerator::duration() {
  if (rng_.percent(45)) return literal(rng_.one_of({-5, 0, 1, 2, 3, 5, 5, 5, 10, 10, 10, 20, 40}));
  if (rng_.percent(35)) return reduced(Op::kBitAnd, 15);
  if (rng_.percent(35)) return node(Op::kMultiply, {node(Op::kRandom, {literal(4)}), literal(5)});
  if (rng_.percent(50)) return any();
  // The last whole ms that the clock holds: such a timer runs only if it starts at 0.
  constexpr int64_t kLongestMs = kMax / 1'000'000;
  return literal(rng_.one_of<int64_t>({30'000, int64_t{1} << 31, (int64_t{1} << 32) + 5, kLongestMs - 100,
                                       kLongestMs, kLongestMs + 1, 2 * kLongestMs + 5, kMax}));
}

Expression ExpressionGenerator::leaf() {
  if (!fields_.empty() && rng_.percent(35)) return field(rng_.pick(fields_));
  if (!vars_.empty() && rng_.percent(50)) return var(rng_.pick(vars_));
  if (rng_.percent(30)) return node(op_between(rng_, Op::kPending, Op::kAge));
  return literal(random_value(rng_));
}

Expression ExpressionGenerator::tree(int64_t depth) {
  if (depth == 0) return leaf();
  Expression expression = node(any_operator(rng_));
  while (expression.operands.size() < arity(expression.op)) {
    expression.operands.push_back(tree(rng_.percent(25) ? 0 : depth - 1));
  }
  return expression;
}

// Deep but thin, so that many partial results are held at once.
Expression ExpressionGenerator::spine(int64_t depth) {
  Expression expression = tree(rng_.between(1, 2));
  if (depth > 0) {
    const size_t position = rng_.below(expression.operands.size());
    expression.operands[position] = spine(depth - 1);
  }
  return expression;
}

Expression ExpressionGenerator::reduced(Op op, int64_t by) { return node(op, {tree(2), literal(by)}); }

}  // namespace oracle

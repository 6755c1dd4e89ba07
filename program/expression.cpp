#include "program/expression.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "device/rules/arithmetic.hpp"

namespace agentgpu::program {
namespace {

using bytecode::Op;

int64_t fold(Op op, int64_t a, int64_t b) {
  switch (op) {
    case Op::kAdd: return arithmetic::add(a, b);
    case Op::kSubtract: return arithmetic::subtract(a, b);
    case Op::kMultiply: return arithmetic::multiply(a, b);
    case Op::kDivide: return arithmetic::divide(a, b);
    case Op::kRemainder: return arithmetic::remainder(a, b);
    case Op::kShiftLeft: return arithmetic::shift_left(a, b);
    case Op::kShiftRight: return arithmetic::shift_right(a, b);
    case Op::kLess: return static_cast<int64_t>(a < b);
    case Op::kLessEqual: return static_cast<int64_t>(a <= b);
    case Op::kEqual: return static_cast<int64_t>(a == b);
    case Op::kNotEqual: return static_cast<int64_t>(a != b);
    case Op::kBitAnd: return a & b;
    case Op::kBitXor: return a ^ b;
    case Op::kBitOr: return a | b;
    case Op::kAnd: return static_cast<int64_t>(a != 0 && b != 0);
    case Op::kOr: return static_cast<int64_t>(a != 0 || b != 0);
    case Op::kMin: return std::min(a, b);
    case Op::kMax: return std::max(a, b);
    default: throw std::logic_error("an operator that can't be folded");
  }
}

bool commutes(Op op) {
  switch (op) {
    case Op::kAdd:
    case Op::kMultiply:
    case Op::kEqual:
    case Op::kNotEqual:
    case Op::kBitAnd:
    case Op::kBitXor:
    case Op::kBitOr:
    case Op::kAnd:
    case Op::kOr:
    case Op::kMin:
    case Op::kMax: return true;
    default: return false;
  }
}

// Whether `a OP b` is `a`.
bool is_neutral(Op op, int64_t b) {
  switch (op) {
    case Op::kAdd:
    case Op::kSubtract:
    case Op::kBitXor:
    case Op::kBitOr: return b == 0;
    case Op::kShiftLeft:
    case Op::kShiftRight: return b <= 0;
    case Op::kMultiply:
    case Op::kDivide: return b == 1;
    default: return false;
  }
}

}  // namespace

Value Value::salt(std::string_view place, int64_t ordinal) {
  const std::string text = fmt::format("{} {}", place, ordinal);
  return constant(static_cast<int64_t>(XXH3_64bits(text.data(), text.size())));
}

bool Expression::Node::is_comparison() const {
  return op == Op::kLess || op == Op::kLessEqual || op == Op::kEqual || op == Op::kNotEqual;
}

bool Expression::Node::is_boolean() const { return is_comparison() || op == Op::kAnd || op == Op::kOr; }

std::optional<int64_t> Expression::constant_of(Id id) const {
  const Node& node = nodes_[id];
  if (!node.is_leaf() || node.value.kind != Value::Kind::kConstant) return std::nullopt;
  return node.value.number;
}

bool Expression::compares_with_zero(Id id, Op op) const {
  return nodes_[id].op == op && constant_of(nodes_[id].b) == 0;
}

Expression::Id Expression::leaf(Value value) {
  if (value.kind == Value::Kind::kVar) vars_read_.set(value.number);
  if (value.kind == Value::Kind::kFrame) is_steady_ = false;
  return add({.value = value});
}

// Sums are never regrouped, since saturation makes the grouping matter.
Expression::Id Expression::binary(Op op, Id a, Id b) {
  if (op == Op::kRandom) {
    is_steady_ = false;
    return constant_of(a).value_or(2) <= 1 ? constant(0) : add_binary(op, a, b);
  }
  if (op == Op::kAnd || op == Op::kOr) {
    a = as_condition(a);
    b = as_condition(b);
  }
  if (commutes(op) && constant_of(a)) std::swap(a, b);
  if (const auto right = constant_of(b)) {
    if (const auto left = constant_of(a)) return constant(fold(op, *left, *right));
    if (const auto simpler = simplify(op, a, *right)) return *simpler;
  }
  if (op == Op::kAdd && compares_with_zero(a, Op::kNotEqual)) std::swap(a, b);
  if (op == Op::kAdd && compares_with_zero(b, Op::kNotEqual)) return add_binary(Op::kTally, a, nodes_[b].a);
  return add_binary(op, a, b);
}

Expression::Id Expression::choice(Id condition, Id if_true, Id if_false) {
  if (const auto known = constant_of(condition)) return *known != 0 ? if_true : if_false;
  condition = as_condition(condition);
  if (compares_with_zero(condition, Op::kEqual)) {
    condition = nodes_[condition].a;
    std::swap(if_true, if_false);
  }
  // Any other choice takes two instructions.
  if (constant_of(if_false) == 0) return add_binary(Op::kOnlyIf, condition, if_true);
  if (constant_of(if_true) == 0 && nodes_[condition].is_comparison())
    return add_binary(Op::kOnlyIf, as_condition(logical_not(condition)), if_false);
  const uint32_t temporaries = std::max(
      {nodes_[if_false].temporaries, nodes_[if_true].temporaries + 1, nodes_[condition].temporaries + 2});
  return add({Op::kMoveIf, temporaries, condition, if_true, if_false, {}});
}

Expression::Id Expression::add(const Node& node) {
  nodes_.push_back(node);
  return static_cast<Id>(nodes_.size() - 1);
}

// Sethi and Ullman's count: the side that needs more goes first, and then holds only one.
Expression::Id Expression::add_binary(Op op, Id a, Id b) {
  const auto [fewer, more] = std::minmax(nodes_[a].temporaries, nodes_[b].temporaries);
  return add({op, std::max(more, fewer + 1), a, b, 0, {}});
}

Expression::Id Expression::truth_of(Id id) {
  return nodes_[id].is_boolean() ? id : add_binary(Op::kNotEqual, id, constant(0));
}

Expression::Id Expression::opposite_of(Id comparison) {
  const Op op = nodes_[comparison].op;
  const Id a = nodes_[comparison].a;
  const Id b = nodes_[comparison].b;
  if (op == Op::kLess) return add_binary(Op::kLessEqual, b, a);
  if (op == Op::kLessEqual) return add_binary(Op::kLess, b, a);
  if (op == Op::kNotEqual) return add_binary(Op::kEqual, a, b);
  return constant_of(b) == 0 ? truth_of(a) : add_binary(Op::kNotEqual, a, b);
}

// Where only zero or not matters, `a != 0` is `a`.
Expression::Id Expression::as_condition(Id id) const {
  return compares_with_zero(id, Op::kNotEqual) ? nodes_[id].a : id;
}

std::optional<Expression::Id> Expression::simplify(Op op, Id a, int64_t b) {
  if (is_neutral(op, b)) return a;
  if (op == Op::kAnd) return b != 0 ? truth_of(a) : constant(0);
  if (op == Op::kOr) return b != 0 ? constant(1) : truth_of(a);
  if (b != 0) return std::nullopt;
  if (op == Op::kMultiply || op == Op::kBitAnd) return constant(0);
  if (op == Op::kNotEqual) return truth_of(a);
  if (op == Op::kEqual && nodes_[a].is_comparison()) return opposite_of(a);
  return std::nullopt;
}

}  // namespace agentgpu::program

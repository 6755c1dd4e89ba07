// Expressions as trees, and what they are worth.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace oracle {

inline constexpr int64_t kMin = std::numeric_limits<int64_t>::min();
inline constexpr int64_t kMax = std::numeric_limits<int64_t>::max();

// Of the keys of amounts and claims.
inline constexpr const char* kSharedPrefix = "agentgpu/shared/";

// Vars, args or a result. Two sets are equal whatever order they were filled in.
using Values = std::map<std::string, int64_t>;

enum class Op : uint8_t {
  // No operands.
  kLiteral,
  kVar,
  kField,
  kPending,
  kIndex,
  kAge,
  // One.
  kNot,
  kNegate,
  kRandom,
  // Two.
  kMultiply,
  kDivide,
  kRemainder,
  kAdd,
  kSubtract,
  kShiftLeft,
  kShiftRight,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
  kEqual,
  kNotEqual,
  kBitAnd,
  kBitXor,
  kBitOr,
  kAnd,
  kOr,
  kMinimum,
  kMaximum,
  // Three.
  kConditional,
};
inline constexpr size_t kOpCount = static_cast<size_t>(Op::kConditional) + 1;

struct Expression {
  Op op = Op::kLiteral;
  int64_t value = 0;      // Of a literal.
  std::string name = {};  // Of a var or a field.
  std::vector<Expression> operands = {};

  bool operator==(const Expression&) const = default;
};

inline Expression literal(int64_t value) { return {.value = value}; }
inline Expression var(std::string name) { return {.op = Op::kVar, .name = std::move(name)}; }
inline Expression field(std::string name) { return {.op = Op::kField, .name = std::move(name)}; }
inline Expression node(Op op, std::vector<Expression> operands = {}) {
  return {.op = op, .operands = std::move(operands)};
}

// All that an expression can read.
struct Scope {
  const Values& vars;
  const Values& fields;  // One that is missing is 0.
  int64_t pending = 0;
  int64_t index = 0;
  int64_t age_ms = 0;
  // For random().
  std::string_view key = {};
  uint64_t history = 0;
};

using OpCounts = std::array<uint64_t, kOpCount>;

// `place` says where the expression stands in its program, such as "set.delay_ms"; it salts random().
int64_t evaluate(const Expression& expression, std::string_view place, const Scope& scope,
                 OpCounts& evaluated);

}  // namespace oracle

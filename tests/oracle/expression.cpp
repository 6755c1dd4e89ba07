#include "tests/oracle/expression.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <stdexcept>

namespace oracle {
namespace {

// Holds the exact result of any operator on two 64-bit values.
using Wide = __int128;

int64_t saturate(Wide value) { return static_cast<int64_t>(std::clamp<Wide>(value, kMin, kMax)); }

Wide truth(bool holds) { return holds ? 1 : 0; }

Wide power_of_two(Wide shift) { return Wide{1} << static_cast<int>(std::clamp<Wide>(shift, 0, 63)); }

Wide divide_rounding_down(Wide a, Wide positive) { return a / positive - truth(a % positive < 0); }

Wide binary(Op op, Wide a, Wide b) {
  switch (op) {
    case Op::kMultiply: return a * b;
    case Op::kDivide: return b == 0 ? 0 : a / b;
    case Op::kRemainder: return b == 0 ? 0 : a % b;
    case Op::kAdd: return a + b;
    case Op::kSubtract: return a - b;
    case Op::kShiftLeft: return a * power_of_two(b);
    case Op::kShiftRight: return divide_rounding_down(a, power_of_two(b));
    case Op::kLess: return truth(a < b);
    case Op::kLessEqual: return truth(a <= b);
    case Op::kGreater: return truth(a > b);
    case Op::kGreaterEqual: return truth(a >= b);
    case Op::kEqual: return truth(a == b);
    case Op::kNotEqual: return truth(a != b);
    case Op::kBitAnd: return a & b;
    case Op::kBitXor: return a ^ b;
    case Op::kBitOr: return a | b;
    case Op::kAnd: return truth(a != 0 && b != 0);
    case Op::kOr: return truth(a != 0 || b != 0);
    case Op::kMinimum: return std::min(a, b);
    case Op::kMaximum: return std::max(a, b);
    default: throw std::logic_error("not a binary operator");
  }
}

uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58'476D'1CE4'E5B9;
  x = (x ^ (x >> 27)) * 0x94D0'49BB'1331'11EB;
  return x ^ (x >> 31);
}

// A shared key's hash has another upper half, which puts it on the first shard.
XXH128_hash_t hash_of(std::string_view key) {
  XXH128_hash_t hash = XXH3_128bits(key.data(), key.size());
  if (key.starts_with(kSharedPrefix)) hash.high64 = hash.low64 ^ (hash.high64 >> 24) * 0xF1DE'83E1'9937'733D;
  return hash;
}

// Nothing has a side effect, so this visits every node, in the order of the text. That numbers the
// `random` tokens, also those in a branch that isn't taken.
class Evaluator {
 public:
  Evaluator(std::string_view place, const Scope& scope, OpCounts& evaluated)
      : place_(place), scope_(scope), evaluated_(evaluated) {}

  int64_t value_of(const Expression& expression) {
    ++evaluated_.at(static_cast<size_t>(expression.op));
    const int token = expression.op == Op::kRandom ? random_tokens_++ : 0;
    std::array<int64_t, 3> operands{};
    for (size_t i = 0; i < expression.operands.size(); ++i) operands.at(i) = value_of(expression.operands[i]);
    const auto [a, b, c] = operands;

    switch (expression.op) {
      case Op::kLiteral: return expression.value;
      case Op::kVar: return scope_.vars.at(expression.name);
      case Op::kField: return scope_.fields.contains(expression.name) ? scope_.fields.at(expression.name) : 0;
      case Op::kPending: return scope_.pending;
      case Op::kIndex: return scope_.index;
      case Op::kAge: return scope_.age_ms;
      case Op::kNot: return a == 0 ? 1 : 0;
      case Op::kNegate: return saturate(-Wide{a});
      case Op::kRandom: return random(a, token);
      case Op::kConditional: return a != 0 ? b : c;
      default: return saturate(binary(expression.op, a, b));
    }
  }

 private:
  [[nodiscard]] int64_t random(int64_t bound, int token) const {
    if (bound < 1) return 0;
    const std::string site = fmt::format("{} {}", place_, token);
    const uint64_t salt = XXH3_64bits(site.data(), site.size());
    const XXH128_hash_t key = hash_of(scope_.key);
    const uint64_t bits = mix(mix(mix(key.low64 ^ salt) ^ key.high64) + scope_.history);
    return static_cast<int64_t>(bits % static_cast<uint64_t>(bound));
  }

  std::string_view place_;
  const Scope& scope_;
  OpCounts& evaluated_;
  int random_tokens_ = 0;
};

}  // namespace

int64_t evaluate(const Expression& expression, std::string_view place, const Scope& scope,
                 OpCounts& evaluated) {
  return Evaluator(place, scope, evaluated).value_of(expression);
}

}  // namespace oracle

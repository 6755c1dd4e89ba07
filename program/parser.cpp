#include "program/parser.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>
#include <vector>

#include "program/compile_error.hpp"
#include "program/suggest.hpp"

namespace agentgpu::program {
namespace {

using bytecode::Op;
using Id = Expression::Id;

constexpr auto kBuiltinValues = std::to_array<std::string_view>({"pending", "index", "age", "true", "false"});
constexpr auto kFunctions = std::to_array<std::string_view>({"min", "max", "random"});

struct Operator {
  std::string_view token;
  int precedence;
  Op op;
  bool is_mirrored = false;
};

constexpr auto kOperators = std::to_array<Operator>({
    {"*", 10, Op::kMultiply},
    {"/", 10, Op::kDivide},
    {"%", 10, Op::kRemainder},
    {"+", 9, Op::kAdd},
    {"-", 9, Op::kSubtract},
    {"<<", 8, Op::kShiftLeft},
    {">>", 8, Op::kShiftRight},
    {"<", 7, Op::kLess},
    {"<=", 7, Op::kLessEqual},
    {">", 7, Op::kLess, true},
    {">=", 7, Op::kLessEqual, true},
    {"==", 6, Op::kEqual},
    {"!=", 6, Op::kNotEqual},
    {"&", 5, Op::kBitAnd},
    {"^", 4, Op::kBitXor},
    {"|", 3, Op::kBitOr},
    {"&&", 2, Op::kAnd},
    {"||", 1, Op::kOr},
});

// What other languages write.
constexpr auto kHabits = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"=", "write '==' to compare"},
    {"=>", "write '>='"},
    {"=<", "write '<='"},
    {"<>", "write '!='"},
    {"and", "write '&&'"},
    {"AND", "write '&&'"},
    {"or", "write '||'"},
    {"OR", "write '||'"},
    {"not", "write '!'"},
    {"NOT", "write '!'"},
    {"if", "write 'condition ? a : b'"},
    {"**", "for a power of two, write '1 << n'"},
    {"+=", "write the new value, as in 'n + 1'"},
    {"-=", "write the new value, as in 'n - 1'"},
    {"++", "write the new value, as in 'n + 1'"},
    {"'", "values are integers, never text"},
    {"\"", "values are integers, never text"},
});

const Operator* find_operator(std::string_view token) {
  const auto* found = std::ranges::find(kOperators, token, &Operator::token);
  return found == kOperators.end() ? nullptr : found;
}

std::string habit_advice(std::string_view token) {
  for (const auto& [habit, advice] : kHabits) {
    if (habit == token) return fmt::format("; {}", advice);
  }
  return "";
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool is_word_part(char c) { return is_letter(c) || is_digit(c); }
bool is_number_part(char c) { return is_word_part(c) || c == '.'; }
bool is_beyond_ascii(char c) { return static_cast<unsigned char>(c) >= 0x80; }

// Anything is some token, so that the parser can say what it expected in its place.
std::string_view first_token(std::string_view text) {
  const auto run = [text](bool (*belongs)(char)) {
    return std::string_view(text.begin(), std::ranges::find_if_not(text, belongs));
  };
  if (text.empty()) return text;
  if (is_letter(text.front())) return run(is_word_part);
  if (is_digit(text.front())) return run(is_number_part);
  if (is_beyond_ascii(text.front())) return run(is_beyond_ascii);
  const std::string_view pair = text.substr(0, 2);
  return find_operator(pair) != nullptr || !habit_advice(pair).empty() ? pair : text.substr(0, 1);
}

class Parser {
 public:
  Parser(const source::Text& text, const Scope& scope)
      : text_(text.text), rest_(text_), scope_(scope), tree_(text.line) {}

  Expression parse() && {
    advance();
    if (token_.empty()) refuse(tree_.line(), "the expression is empty");
    tree_.set_root(conditional());
    if (!token_.empty()) unexpected("an operator");
    return std::move(tree_);
  }

 private:
  [[noreturn]] void fail(const std::string& cause, const std::string& advice = "") const {
    refuse(tree_.line(), "{} in {}{}", cause, quote(text_), advice);
  }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    fail(fmt::format("expected {} but found {}", wanted, token_.empty() ? "the end" : quote(token_)),
         habit_advice(token_));
  }

  // Returns the token that it leaves.
  std::string_view advance() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    const std::string_view next = first_token(rest_);
    rest_.remove_prefix(next.size());
    return std::exchange(token_, next);
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) unexpected(quote(token));
  }

  // All recursion without a bound of its own goes through here.
  Id nested(Id (Parser::*rule)()) {
    if (++depth_ > limits::kExpressionDepth) {
      fail(fmt::format("more than {} levels of nesting", limits::kExpressionDepth));
    }
    const Id id = (this->*rule)();
    --depth_;
    return id;
  }

  // A chain such as `a ? 1 : b ? 2 : 3` is a list to its writer, and so is not nested.
  Id conditional() {
    std::vector<std::pair<Id, Id>> cases;
    Id id = operation(1);
    while (accept("?")) {
      cases.emplace_back(id, nested(&Parser::conditional));
      expect(":");
      id = operation(1);
    }
    for (; !cases.empty(); cases.pop_back()) id = tree_.choice(cases.back().first, cases.back().second, id);
    return id;
  }

  Id operation(int precedence_min) {
    Id left = unary();
    for (;;) {
      const Operator* next = find_operator(token_);
      if (next == nullptr || next->precedence < precedence_min) return left;
      advance();
      const Id right = operation(next->precedence + 1);
      left = next->is_mirrored ? tree_.binary(next->op, right, left) : tree_.binary(next->op, left, right);
    }
  }

  Id unary() {
    if (accept("!")) return tree_.logical_not(nested(&Parser::unary));
    if (!accept("-")) return primary();
    // The lowest integer has no positive twin to negate.
    if (at_number()) return number("-");
    const Id operand = nested(&Parser::unary);
    return tree_.binary(Op::kSubtract, tree_.constant(0), operand);
  }

  Id primary() {
    if (at_number()) return number("");
    if (accept("(")) {
      const Id id = nested(&Parser::conditional);
      expect(")");
      return id;
    }
    if (!is_identifier(token_)) unexpected("a value");
    const std::string_view name = advance();
    if (name == "event") return field();
    return token_ == "(" ? call(name) : variable(name);
  }

  [[nodiscard]] bool at_number() const { return !token_.empty() && is_digit(token_.front()); }

  Id number(std::string digits) {
    const std::string_view token = advance();
    std::ranges::remove_copy(token, std::back_inserter(digits), '_');
    int64_t value = 0;
    const char* const end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), end, value);
    if (stop != end || token.ends_with('_')) {
      fail(quote(token) + " is not a decimal integer",
           *stop == '.' ? "; there are no fractions, so write 'n * 3 / 2' for 1.5 times n" : "");
    }
    if (error != std::errc()) fail(quote(token) + " does not fit in 64 bits");
    return tree_.constant(value);
  }

  Id field() {
    if (!accept(".") || !is_identifier(token_)) fail("'event' needs a field", "; write event.NAME");
    const std::string_view name = advance();
    if (scope_.event == nullptr) {
      fail(fmt::format("event.{} is outside a rule with 'on'", name), "; keep it in a var with 'set'");
    }
    const auto& fields = scope_.event->fields;
    const auto found = std::ranges::find(fields, name);
    if (found == fields.end()) {
      fail(fmt::format("event {} has no field {}", quote(scope_.event->name), quote(name)),
           suggest(name, fields));
    }
    return tree_.leaf(Value::frame(bytecode::kFirstField + (found - fields.begin())));
  }

  std::vector<Id> arguments(std::string_view function, size_t count) {
    std::vector<Id> ids;
    expect("(");
    if (token_ != ")") {
      do {
        ids.push_back(nested(&Parser::conditional));
      } while (accept(","));
    }
    expect(")");
    if (ids.size() != count) {
      fail(fmt::format("{} takes {} but has {}", quote(function),
                       count == 1 ? "one argument" : "two arguments", ids.size()));
    }
    return ids;
  }

  Id call(std::string_view name) {
    if (name == "random") {
      const int64_t ordinal = randoms_++;
      const Id salt = tree_.leaf(scope_.place.empty() ? Value{Value::Kind::kGuardSalt, ordinal}
                                                      : Value::salt(scope_.place, ordinal));
      return tree_.binary(Op::kRandom, arguments(name, 1)[0], salt);
    }
    if (name != "min" && name != "max") {
      std::string advice = habit_advice(name);
      if (advice.empty()) advice = suggest(name, kFunctions);
      fail("unknown function " + quote(name), advice.empty() ? "; there are min, max and random" : advice);
    }
    const std::vector<Id> ids = arguments(name, 2);
    return tree_.binary(name == "min" ? Op::kMin : Op::kMax, ids[0], ids[1]);
  }

  Id variable(std::string_view name) {
    const auto frame = [this](bytecode::Frame word, Scope::Zeros zero_from) {
      return tree_.leaf(scope_.zeros >= zero_from ? Value::constant(0) : Value::frame(word));
    };
    if (name == "true") return tree_.constant(1);
    if (name == "false") return tree_.constant(0);
    if (name == "pending") return frame(bytecode::kPending, Scope::Zeros::kPending);
    if (name == "index") return frame(bytecode::kIndex, Scope::Zeros::kAll);
    if (name == "age") return frame(bytecode::kAge, Scope::Zeros::kAll);
    const auto found = std::ranges::find(scope_.vars, name, &Var::name);
    if (found != scope_.vars.end()) return tree_.leaf(Value::var(found - scope_.vars.begin()));
    if (is_builtin_name(name)) fail(quote(name) + " is a function and needs parentheses");
    fail("unknown var " + quote(name), var_advice(name));
  }

  [[nodiscard]] std::string var_advice(std::string_view name) const {
    if (std::string advice = habit_advice(name); !advice.empty()) return advice;
    if (token_ == ".") return "; only 'event' has fields, and a var is written without a prefix";
    std::vector<std::string_view> names;
    for (const Var& var : scope_.vars) names.emplace_back(var.name);
    names.insert(names.end(), kBuiltinValues.begin(), kBuiltinValues.end());
    if (scope_.event != nullptr) {
      const auto& fields = scope_.event->fields;
      names.insert(names.end(), fields.begin(), fields.end());
      const auto meant = nearest(name, names);
      if (meant && std::ranges::find(fields, *meant) != fields.end() &&
          std::ranges::count(names, *meant) == 1) {
        return fmt::format("; did you mean 'event.{}'?", *meant);
      }
    }
    const std::string advice = suggest(name, names);
    return advice.empty() ? "; declare it in [vars]" : advice;
  }

  std::string_view text_;
  std::string_view rest_;
  std::string_view token_;  // Empty at the end.
  const Scope& scope_;
  Expression tree_;
  uint32_t depth_ = 0;
  int64_t randoms_ = 0;
};

}  // namespace

Expression parse(const source::Text& text, const Scope& scope) { return Parser(text, scope).parse(); }

bool is_identifier(std::string_view name) {
  return !name.empty() && is_letter(name.front()) && std::ranges::all_of(name, is_word_part);
}

bool is_builtin_name(std::string_view name) {
  return name == "event" ||
         std::ranges::count(kBuiltinValues, name) + std::ranges::count(kFunctions, name) > 0;
}

}  // namespace agentgpu::program

#include "tests/oracle/reader.hpp"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>

namespace oracle {
namespace {

struct Infix {
  std::string_view token;
  Op op;
  int strength;
};

// A token comes before those that it begins with.
constexpr std::array<Infix, 18> kInfixes{{
    {"||", Op::kOr, 1},
    {"&&", Op::kAnd, 2},
    {"|", Op::kBitOr, 3},
    {"^", Op::kBitXor, 4},
    {"&", Op::kBitAnd, 5},
    {"==", Op::kEqual, 6},
    {"!=", Op::kNotEqual, 6},
    {"<<", Op::kShiftLeft, 8},
    {">>", Op::kShiftRight, 8},
    {"<=", Op::kLessEqual, 7},
    {">=", Op::kGreaterEqual, 7},
    {"<", Op::kLess, 7},
    {">", Op::kGreater, 7},
    {"+", Op::kAdd, 9},
    {"-", Op::kSubtract, 9},
    {"*", Op::kMultiply, 10},
    {"/", Op::kDivide, 10},
    {"%", Op::kRemainder, 10},
}};

class ExpressionReader {
 public:
  explicit ExpressionReader(std::string_view text) : rest_(text) {}

  Expression whole() {
    Expression expression = conditional();
    if (!ahead().empty()) fail("the end");
    return expression;
  }

 private:
  [[noreturn]] void fail(std::string_view wanted) const {
    throw std::runtime_error(fmt::format("expected {} at '{}'", wanted, rest_));
  }

  std::string_view ahead() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \t\n")));
    return rest_;
  }

  bool take(std::string_view token) {
    if (!ahead().starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  // What follows `opening`.
  Expression after(std::string_view opening) {
    if (!take(opening)) fail(opening);
    return conditional();
  }

  Expression closed(Expression expression) {
    if (!take(")")) fail(")");
    return expression;
  }

  // A name or a number.
  std::string word() {
    const std::string_view text = ahead();
    const auto is_part = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    std::string found(text.begin(), std::ranges::find_if_not(text, is_part));
    if (found.empty()) fail("a value");
    rest_.remove_prefix(found.size());
    return found;
  }

  Expression conditional() {
    Expression condition = binary(1);
    if (!ahead().starts_with('?')) return condition;
    return node(Op::kConditional, {condition, after("?"), after(":")});
  }

  Expression binary(int weakest) {
    Expression left = unary();
    for (;;) {
      const auto* const infix =
          std::ranges::find_if(kInfixes, [this](const Infix& one) { return ahead().starts_with(one.token); });
      if (infix == kInfixes.end() || infix->strength < weakest) return left;
      take(infix->token);
      left = node(infix->op, {left, binary(infix->strength + 1)});
    }
  }

  Expression unary() {
    if (take("-9223372036854775808")) return literal(kMin);  // Its digits alone are no number.
    if (take("-")) return node(Op::kNegate, {unary()});
    if (take("!")) return node(Op::kNot, {unary()});
    if (ahead().starts_with('(')) return closed(after("("));
    return primary(word());
  }

  Expression primary(std::string text) {
    if (std::isdigit(text.front()) != 0) {
      std::erase(text, '_');
      return literal(std::stoll(text));
    }
    if (text == "true" || text == "false") return literal(text == "true" ? 1 : 0);
    if (text == "event" && take(".")) return field(word());
    if (text == "pending") return node(Op::kPending);
    if (text == "index") return node(Op::kIndex);
    if (text == "age") return node(Op::kAge);
    if (text == "random") return closed(node(Op::kRandom, {after("(")}));
    if (text == "min") return closed(node(Op::kMinimum, {after("("), after(",")}));
    if (text == "max") return closed(node(Op::kMaximum, {after("("), after(",")}));
    return var(text);
  }

  std::string_view rest_;
};

using Node = toml::node_view<const toml::node>;

// In the order of the text. None if the table is missing.
std::vector<std::pair<std::string, Node>> members_of(Node table) {
  std::vector<std::pair<std::string, Node>> members;
  if (!table) return members;
  for (const auto& [key, value] : *table.as_table()) members.emplace_back(key.str(), value);
  std::ranges::sort(members, {}, [](const auto& member) {
    const toml::source_position start = member.second.node()->source().begin;
    return std::pair(start.line, start.column);
  });
  return members;
}

std::string name_in(Node value) { return value.value_or(std::string()); }

std::optional<Expression> expression_in(Node value) {
  if (!value) return std::nullopt;
  return value.is_string() ? read_expression(name_in(value)) : literal(value.value<int64_t>().value());
}

std::vector<NamedExpression> expressions_in(Node table) {
  std::vector<NamedExpression> list;
  for (const auto& [name, value] : members_of(table)) list.push_back({name, expression_in(value).value()});
  return list;
}

std::vector<Rule> rules_in(Node list) {
  std::vector<Rule> rules;
  for (size_t i = 0; const Node rule = list[i]; ++i) {
    rules.push_back({.on = name_in(rule["on"]),
                     .when = expression_in(rule["when"]),
                     .set = expressions_in(rule["set"]),
                     .target = name_in(rule["goto"])});
  }
  return rules;
}

State state_in(const std::string& name, Node table) {
  return {.name = name,
          .final = table["final"].value_or(false),
          .call = name_in(table["call"]),
          .queue = name_in(table["queue"]),
          .count = expression_in(table["count"]),
          .args = expressions_in(table["args"]),
          .timeout = expression_in(table["timeout"]),
          .timeout_from_delivery = name_in(table["timeout_from"]) == "delivery",
          .report = expressions_in(table["report"]),
          .rules = rules_in(table["rules"])};
}

}  // namespace

Expression read_expression(std::string_view text) { return ExpressionReader(text).whole(); }

Program read_program(std::string_view toml) {
  const toml::table file = toml::parse(toml);
  Program program{.name = name_in(file["name"]),
                  .start = name_in(file["start"]),
                  .deadline = expression_in(file["deadline"]),
                  .shares = file["shares"].value_or(false),
                  .rules = rules_in(file["rules"])};
  for (size_t i = 0; const Node need = file["needs"][i]; ++i)
    program.needs.push_back({name_in(need["amount"]), name_in(need["size"]), name_in(need["used"])});
  for (const auto& [name, value] : members_of(file["vars"]))
    program.vars.push_back({name, value.value<int64_t>().value()});
  for (const auto& [name, fields] : members_of(file["events"])) {
    Event& event = program.events.emplace_back(Event{name});
    for (size_t i = 0; fields[i]; ++i) event.fields.push_back(name_in(fields[i]));
  }
  for (const auto& [name, table] : members_of(file["states"]))
    program.states.push_back(state_in(name, table));
  return program;
}

}  // namespace oracle

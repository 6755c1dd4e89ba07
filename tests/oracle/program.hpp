// A program as plain data. Lists keep the order in which the text gives them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tests/oracle/expression.hpp"

namespace oracle {

inline constexpr const char* kTimeout = "timeout";
inline constexpr const char* kDeadline = "deadline";
inline constexpr const char* kWake = "wake";
inline constexpr const char* kFaulted = "faulted";

struct NamedValue {
  std::string name;
  int64_t value = 0;

  bool operator==(const NamedValue&) const = default;
};

struct NamedExpression {
  std::string name;
  Expression expression;

  bool operator==(const NamedExpression&) const = default;
};

struct Event {
  std::string name;
  std::vector<std::string> fields = {};

  bool operator==(const Event&) const = default;
};

struct Rule {
  std::string on = {};  // Empty in an automatic rule.
  std::optional<Expression> when = {};
  std::vector<NamedExpression> set = {};
  std::string target = {};  // `goto`. Empty if the session stays.

  bool operator==(const Rule&) const = default;
};

struct State {
  std::string name;
  bool final = false;
  std::string call = {};  // Empty if there is none, like `queue`.
  std::string queue = {};
  std::optional<Expression> count = {};
  std::vector<NamedExpression> args = {};
  std::optional<Expression> timeout = {};
  bool timeout_from_delivery = false;
  std::vector<NamedExpression> report = {};
  std::vector<Rule> rules = {};

  bool operator==(const State&) const = default;
};

// Three names of vars.
struct Need {
  std::string amount;
  std::string size;
  std::string used;

  bool operator==(const Need&) const = default;
};

struct Program {
  std::string name;
  std::string start;
  std::optional<Expression> deadline = {};
  bool shares = false;
  std::vector<Need> needs = {};
  std::vector<NamedValue> vars = {};  // Its own.
  std::vector<Event> events = {};
  std::vector<State> states = {};
  std::vector<Rule> rules = {};

  bool operator==(const Program&) const = default;
};

// The built-in vars of an amount or a claim: those that an open or a rule may set, and the others.
std::vector<NamedValue> settable_built_ins(const Program& program);
std::vector<NamedValue> kept_built_ins(const Program& program);

// The element of `items` with that name, or null.
template <typename T>
const T* find_named(const std::vector<T>& items, const std::string& name) {
  for (const T& item : items) {
    if (item.name == name) return &item;
  }
  return nullptr;
}

// These print the fewest parentheses that C's precedence allows. Seed 0 gives the usual spelling;
// others vary the spacing, the quotes, the form of tables and how numbers are written.
std::string to_text(const Expression& expression, uint64_t seed = 0);
std::string to_toml(const Program& program, uint64_t seed = 0);

}  // namespace oracle

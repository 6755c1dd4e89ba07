#include "tests/oracle/program.hpp"

#include <fmt/core.h>

#include "tests/oracle/rng.hpp"

namespace oracle {
namespace {

// C's levels. A higher one binds more tightly.
enum Level : uint8_t {
  kAnyLevel,
  kConditional = kAnyLevel,
  kOr,
  kAnd,
  kBitOr,
  kBitXor,
  kBitAnd,
  kEquality,
  kRelation,
  kShift,
  kSum,
  kProduct,
  kPrefix,
  kPrimary,
};

struct Syntax {
  const char* token;
  Level level;
};

Syntax syntax_of(Op op) {
  switch (op) {
    case Op::kPending: return {"pending", kPrimary};
    case Op::kIndex: return {"index", kPrimary};
    case Op::kAge: return {"age", kPrimary};
    case Op::kRandom: return {"random", kPrimary};
    case Op::kMinimum: return {"min", kPrimary};
    case Op::kMaximum: return {"max", kPrimary};
    case Op::kNot: return {"!", kPrefix};
    case Op::kNegate: return {"-", kPrefix};
    case Op::kMultiply: return {"*", kProduct};
    case Op::kDivide: return {"/", kProduct};
    case Op::kRemainder: return {"%", kProduct};
    case Op::kAdd: return {"+", kSum};
    case Op::kSubtract: return {"-", kSum};
    case Op::kShiftLeft: return {"<<", kShift};
    case Op::kShiftRight: return {">>", kShift};
    case Op::kLess: return {"<", kRelation};
    case Op::kLessEqual: return {"<=", kRelation};
    case Op::kGreater: return {">", kRelation};
    case Op::kGreaterEqual: return {">=", kRelation};
    case Op::kEqual: return {"==", kEquality};
    case Op::kNotEqual: return {"!=", kEquality};
    case Op::kBitAnd: return {"&", kBitAnd};
    case Op::kBitXor: return {"^", kBitXor};
    case Op::kBitOr: return {"|", kBitOr};
    case Op::kAnd: return {"&&", kAnd};
    case Op::kOr: return {"||", kOr};
    case Op::kConditional: return {"?", kConditional};
    default: return {"", kPrimary};
  }
}

class Printer {
 public:
  explicit Printer(uint64_t seed) : rng_(seed), varied_(seed != 0) {}

  std::string text_of(const Expression& expression) {
    text_.clear();
    write(expression, kAnyLevel);
    return text_;
  }

  std::string toml_of(const Program& program) {
    put_name("name", program.name);
    put_name("start", program.start);
    put_expression("deadline", program.deadline);
    if (program.shares) put("shares", "true");
    put_needs(program.needs);
    if (!program.vars.empty() || vary(50)) toml_ += "\n[vars]\n";
    for (const auto& [name, value] : program.vars) put(name, integer(value));
    if (!program.events.empty() || vary(50)) toml_ += "\n[events]\n";
    for (const Event& event : program.events) put(event.name, list_of(event.fields));

    // Global rules come after a state's own, wherever the text has them.
    const bool globals_first = vary(50);
    if (globals_first) put_rules("rules", program.rules);
    for (const State& state : program.states) put_state(state);
    if (!globals_first) put_rules("rules", program.rules);
    return toml_;
  }

 private:
  bool vary(int percent) { return varied_ && rng_.percent(percent); }

  void token(const std::string& text) {
    // C would read two minus signs as one token.
    if (text_.ends_with('-') && text.starts_with('-')) text_ += ' ';
    text_ += text;
  }

  void space(const char* usual) { text_ += vary(40) ? rng_.one_of({"", "", "", " ", "  "}) : usual; }

  void infix(const char* text) {
    space(" ");
    token(text);
    space(" ");
  }

  void write(const Expression& expression, int lowest_level) {
    const bool parenthesized = syntax_of(expression.op).level < lowest_level;
    if (parenthesized) token("(");
    write_bare(expression);
    if (parenthesized) token(")");
  }

  void write_bare(const Expression& expression) {
    const auto [text, level] = syntax_of(expression.op);
    const std::vector<Expression>& operands = expression.operands;
    if (level == kPrimary) {
      write_primary(expression);
    } else if (level == kPrefix) {
      token(text);
      space("");
      write(operands.at(0), kPrefix);
    } else if (level == kConditional) {
      write(operands.at(0), kConditional + 1);
      infix("?");
      write(operands.at(1), kAnyLevel);
      infix(":");
      write(operands.at(2), kConditional);
    } else {
      write(operands.at(0), level);
      infix(text);
      write(operands.at(1), level + 1);
    }
  }

  void write_primary(const Expression& expression) {
    switch (expression.op) {
      case Op::kLiteral: token(spell(expression.value)); return;
      case Op::kVar: token(expression.name); return;
      case Op::kField: token("event." + expression.name); return;
      default: token(syntax_of(expression.op).token);
    }
    for (size_t i = 0; i < expression.operands.size(); ++i) {
      token(i == 0 ? "(" : ",");
      space(i == 0 ? "" : " ");
      write(expression.operands[i], kAnyLevel);
    }
    if (!expression.operands.empty()) token(")");
  }

  std::string spell(int64_t value) {
    if (value == 0 && vary(30)) return "false";
    if (value == 1 && vary(30)) return "true";
    return std::to_string(value);
  }

  std::string integer(int64_t value) {
    if (value >= 0 && vary(10)) return fmt::format("{:#x}", value);
    if (value >= 0 && vary(5)) return fmt::format("+{}", value);
    if (value >= 1000 && vary(40)) return fmt::format("{}_{:03}", value / 1000, value % 1000);
    return std::to_string(value);
  }

  std::string quoted(const std::string& text) {
    const char quote = vary(20) ? '\'' : '"';
    return quote + text + quote;
  }

  std::string value_of(const Expression& expression) {
    if (expression.op == Op::kLiteral && !vary(40)) return integer(expression.value);
    const std::string margin = vary(5) ? " " : "";
    return quoted(margin + text_of(expression) + margin);
  }

  std::string list_of(const std::vector<std::string>& names) {
    std::string list;
    for (const std::string& name : names) list += (list.empty() ? "" : ", ") + quoted(name);
    return "[" + list + "]";
  }

  void put(const std::string& key, const std::string& value) {
    toml_ += key + (vary(10) ? "=" : " = ") + value;
    toml_ += vary(3) ? " # a remark\n" : "\n";
  }

  void put_name(const std::string& key, const std::string& name) {
    if (!name.empty()) put(key, quoted(name));
  }

  void put_expression(const std::string& key, const std::optional<Expression>& expression) {
    if (expression) put(key, value_of(*expression));
  }

  // Comes last in its parent, since it may open a table of its own.
  void put_table(const std::string& parent, const std::string& key,
                 const std::vector<NamedExpression>& list) {
    if (list.empty()) return;
    if (vary(30)) {
      toml_ += fmt::format("[{}.{}]\n", parent, key);
      for (const auto& [name, expression] : list) put(name, value_of(expression));
      return;
    }
    std::string members;
    for (const auto& [name, expression] : list) {
      members += fmt::format("{}{} = {}", members.empty() ? "" : ", ", name, value_of(expression));
    }
    put(key, "{ " + members + " }");
  }

  void put_needs(const std::vector<Need>& needs) {
    for (const Need& need : needs) {
      toml_ += "\n[[needs]]\n";
      put_name("amount", need.amount);
      put_name("size", need.size);
      put_name("used", need.used);
    }
  }

  void put_rules(const std::string& path, const std::vector<Rule>& rules) {
    for (const Rule& rule : rules) {
      toml_ += fmt::format("\n[[{}]]\n", path);
      put_name("on", rule.on);
      put_expression("when", rule.when);
      put_name("goto", rule.target);
      put_table(path, "set", rule.set);
    }
  }

  void put_state(const State& state) {
    const std::string path = "states." + state.name;
    toml_ += fmt::format("\n[{}]\n", path);
    if (state.final) put("final", "true");
    put_name("call", state.call);
    put_name("queue", state.queue);
    put_expression("count", state.count);
    put_expression("timeout", state.timeout);
    if (state.timeout_from_delivery) {
      put_name("timeout_from", "delivery");
    } else if (state.timeout && !state.call.empty() && state.queue.empty() && vary(20)) {
      put_name("timeout_from", "entry");
    }
    put_table(path, "args", state.args);
    put_table(path, "report", state.report);
    put_rules(path + ".rules", state.rules);
  }

  Rng rng_;
  bool varied_;
  std::string text_;  // The expression being written.
  std::string toml_;
};

}  // namespace

std::vector<NamedValue> settable_built_ins(const Program& program) {
  if (program.shares) return {{"free"}, {"places"}, {"most"}, {"spent"}, {"used"}};
  if (program.needs.empty()) return {};
  return {{"released"}};
}

std::vector<NamedValue> kept_built_ins(const Program& program) {
  if (program.shares) return {{"held"}, {"holders"}, {"grants"}, {"waiting"}, {"wanted"}};
  if (program.needs.empty()) return {};
  return {{"granted"}, {"denied"}, {"owned", 1}};
}

std::string to_text(const Expression& expression, uint64_t seed) { return Printer(seed).text_of(expression); }

std::string to_toml(const Program& program, uint64_t seed) { return Printer(seed).toml_of(program); }

}  // namespace oracle

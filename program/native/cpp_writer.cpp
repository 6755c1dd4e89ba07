#include "program/native/cpp_writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <utility>

#include "device/rules/bytecode.hpp"

namespace agentgpu::program {
namespace {

using bytecode::Instruction;
using bytecode::Op;
using bytecode::Operand;

// In terms of `out`, `a` and `b`. Bit operators stand in for && and ||, which would add branches.
std::string_view expression_for(Op op) {
  using enum Op;
  switch (op) {
    case kMove: return "{a}";
    case kMoveIf: return "{a} != 0 ? {b} : {out}";
    case kAdd: return "arithmetic::add({a}, {b})";
    case kSubtract: return "arithmetic::subtract({a}, {b})";
    case kMultiply: return "arithmetic::multiply({a}, {b})";
    case kDivide: return "arithmetic::divide({a}, {b})";
    case kRemainder: return "arithmetic::remainder({a}, {b})";
    case kShiftLeft: return "arithmetic::shift_left({a}, {b})";
    case kShiftRight: return "arithmetic::shift_right({a}, {b})";
    case kLess:
    case kRequireLess: return "{a} < {b}";
    case kLessEqual:
    case kRequireLessEqual: return "{a} <= {b}";
    case kEqual:
    case kRequireEqual: return "{a} == {b}";
    case kNotEqual:
    case kRequireNotEqual: return "{a} != {b}";
    case kBitAnd: return "{a} & {b}";
    case kBitXor: return "{a} ^ {b}";
    case kBitOr: return "{a} | {b}";
    case kAnd: return "int64_t({a} != 0) & int64_t({b} != 0)";
    case kOr: return "({a} | {b}) != 0";
    case kMin: return "arithmetic::min({a}, {b})";
    case kMax: return "arithmetic::max({a}, {b})";
    case kOnlyIf: return "{a} != 0 ? {b} : 0";
    case kTally: return "arithmetic::add({a}, {b} != 0)";
    case kRandom: return "arithmetic::random({a}, {b}, session.key, session.history + rules)";
    case kCountMove:
    case kGoto:
    case kStay:
    case kNoMatch:
    case kRest:
    case kRemain: break;
  }
  throw std::logic_error("this operation has no value");
}

// A routine is written once for each state that it enters or stays in, so that the state is a constant where
// it ends. Only what can be reached is written. A user's names appear only in comments, and are quoted there.
class FunctionWriter {
 public:
  explicit FunctionWriter(const Program& program) : program_(program) {}

  std::string write(std::string_view name, std::span<const uint16_t> routes) && {
    std::map<RoutineId, std::string> entries{{program_.open, "open"}};
    for (const State& state : program_.states) {
      for (size_t event = 0; event < state.on.size(); ++event) {
        if (state.on[event] != kNoRules)
          entries.try_emplace(state.on[event],
                              fmt::format("{} in {}", event_name(program_, event), state.name));
      }
    }
    line("switch (route) {{");
    for (const auto& [id, use] : entries)
      line("  case {}: {}", routes[id], jump_to({fmt::format("route_{}", id), use, id, {}}));
    line("  default: {}", end("kNoMatch", {}));
    line("}}");
    for (; !unwritten_.empty(); unwritten_.pop_front()) write_copy(unwritten_.front());

    std::string head = fmt::format(
        "template <typename NoteRule, typename End>\nAGENTGPU_LANE auto {}({}) {{\n"
        "  [[maybe_unused]] int64_t* const vars = session.words();\n"
        "  [[maybe_unused]] uint32_t rules = 0;\n  uint8_t moves = 0;\n",
        name, kCppParameters);
    for (const uint32_t number : temporaries_)
      head += fmt::format("  [[maybe_unused]] int64_t t{} = 0;\n", number);
    return head + body_ + "}\n";
  }

 private:
  struct Copy {
    std::string label;
    std::string use;
    RoutineId id;
    std::optional<size_t> state;  // None for an input's rules.
  };

  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    body_ += "  " + fmt::format(format, std::forward<Args>(args)...) + '\n';
  }

  std::string jump_to(const Copy& copy) {
    if (labels_.insert(copy.label).second) unwritten_.push_back(copy);
    return fmt::format("goto {};", copy.label);
  }

  [[nodiscard]] std::string end(std::string_view outcome, std::optional<size_t> number) const {
    if (!number)
      return fmt::format("return end(RuleProgress{{state, 0, Outcome::{}, moves}}, StateEntry{{}});",
                         outcome);
    const State& state = program_.states[*number];
    return fmt::format(
        "return end(RuleProgress{{{}, 0, Outcome::{}, moves}}, StateEntry{{.queue = {:d}, .var_count = {}, "
        ".arg_count = {}, "
        ".is_final = {}, .has_timeout = {}, .times_delivery = {}, .has_report = {}}});",
        *number, outcome, !state.queue.empty(), program_.vars.size() - setting_count(program_),
        state.args.size(), state.is_final, state.has_timeout, state.times_delivery, state.has_report());
  }

  // After a rule of this routine that has no `goto`. The last state that uses it needs no test.
  void write_stay(RoutineId id) {
    std::vector<size_t> users;
    for (size_t number = 0; number < program_.states.size(); ++number) {
      const std::vector<RoutineId>& on = program_.states[number].on;
      if (std::ranges::find(on, id) != on.end()) users.push_back(number);
    }
    for (const size_t number : users) {
      const State& state = program_.states[number];
      const std::string jump =
          jump_to({fmt::format("stay_{}", number), "staying in " + state.name, state.stay, number});
      number == users.back() ? line("{}", jump) : line("if (state == {}) {}", number, jump);
    }
  }

  std::string operand(const Routine& routine, Operand operand) {
    const uint32_t offset = operand.offset();
    switch (operand.space()) {
      case bytecode::kVar: return fmt::format("vars[{}]", offset);
      case bytecode::kSetting: return fmt::format("settings[{}]", offset);
      case bytecode::kConstant: return cpp_literal(routine.words[offset]);
      case bytecode::kFrame: break;
    }
    if (offset < bytecode::kFirstTemporary) return fmt::format("frame[{}]", offset);
    return fmt::format("t{}", *temporaries_.insert(offset - bytecode::kFirstTemporary).first);
  }

  void write_copy(const Copy& copy) {
    const Routine& routine = program_.routines[copy.id];
    body_ += fmt::format("{}:  // {:?}\n", copy.label, copy.use);
    std::set<uint32_t> targets;  // Jumps only go forward.
    for (uint32_t at = 0; at < routine.instruction_count; ++at) {
      if (targets.contains(at)) body_ += fmt::format("{}_at_{}:\n", copy.label, at);
      const auto instruction = Instruction::from_word(routine.words[at]);
      if (instruction.op >= Op::kCountMove) {
        write_control(copy, instruction);
        continue;
      }
      const bool is_jump = instruction.op >= Op::kRequireLess;
      const std::string out = is_jump ? "" : operand(routine, instruction.out);
      const std::string value = fmt::format(
          fmt::runtime(expression_for(instruction.op)), fmt::arg("out", out),
          fmt::arg("a", operand(routine, instruction.a)), fmt::arg("b", operand(routine, instruction.b)));
      if (is_jump) {
        line("if (!({})) goto {}_at_{};", value, copy.label, *targets.insert(instruction.out.bits).first);
      } else {
        line("{} = {};", out, value);
      }
    }
  }

  void write_control(const Copy& copy, Instruction instruction) {
    if (instruction.op == Op::kCountMove) {
      line("if (moves == limits::kMoves) [[unlikely]] {}", end("kFaulted", copy.state));
      return line("++moves;");
    }
    if (instruction.op == Op::kNoMatch) return line("{}", end("kNoMatch", {}));
    if (instruction.op == Op::kRest) return line("{}", end("kEntered", copy.state));
    if (instruction.op == Op::kRemain) return line("{}", end("kRemained", copy.state));

    line("note_rule(moves, {});", instruction.b.bits);
    line("++rules;");
    if (instruction.op == Op::kStay) return write_stay(copy.id);
    const size_t number = instruction.out.bits;
    const State& target = program_.states[number];
    line("frame[bytecode::kPending] = 0;");
    line("{}", jump_to({fmt::format("enter_{}", number), "entering " + target.name, target.enter, number}));
  }

  const Program& program_;
  std::string body_;
  std::deque<Copy> unwritten_;
  std::set<std::string> labels_;
  std::set<uint32_t> temporaries_;
};

}  // namespace

std::string cpp_function(const Program& program, std::string_view name, std::span<const uint16_t> routes) {
  return FunctionWriter(program).write(name, routes);
}

std::string cpp_literal(int64_t number) {
  return number == INT64_MIN ? "int64_t{INT64_MIN}" : fmt::format("int64_t{{{}}}", number);
}

}  // namespace agentgpu::program

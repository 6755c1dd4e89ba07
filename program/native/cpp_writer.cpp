#include "program/native/cpp_writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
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

// It writes only what can be reached. A user's names appear only in comments, and are quoted there.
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
    for (const auto& [id, use] : entries) line("  case {}: {}", routes[id], jump_to(id, use));
    line("  default: return {{state, 0, Outcome::kNoMatch, 0}};");
    line("}}");
    // NOLINTNEXTLINE(modernize-loop-convert): writing one routine may add others.
    for (size_t i = 0; i < reached_.size(); ++i)
      write_routine(reached_[i].first, std::string(reached_[i].second));
    if (may_stay_) write_stays();

    std::string head = fmt::format(
        "template <typename NoteRule>\nAGENTGPU_LANE RuleProgress {}({}) {{\n"
        "  [[maybe_unused]] int64_t* const vars = session.words();\n"
        "  [[maybe_unused]] uint32_t rules = 0;\n  uint8_t moves = 0;\n",
        name, kCppParameters);
    for (const uint32_t number : temporaries_)
      head += fmt::format("  [[maybe_unused]] int64_t t{} = 0;\n", number);
    return head + body_ + "}\n";
  }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    body_ += "  " + fmt::format(format, std::forward<Args>(args)...) + '\n';
  }

  std::string jump_to(RoutineId id, const std::string& use) {
    if (seen_.insert(id).second) reached_.emplace_back(id, use);
    return fmt::format("goto routine_{};", id);
  }

  std::string stay_in(const State& state) { return jump_to(state.stay, "staying in " + state.name); }

  void write_stays() {
    body_ += "stay:\n";
    line("switch (state) {{");
    for (size_t number = 0; number + 1 < program_.states.size(); ++number) {
      if (!program_.states[number].is_final) line("  case {}: {}", number, stay_in(program_.states[number]));
    }
    line("  default: {}", stay_in(program_.states.back()));
    line("}}");
  }

  // A state whose `on` has this routine. Null if there are several with different `stay` routines.
  [[nodiscard]] const State* only_stay_after(RoutineId id) const {
    const State* found = nullptr;
    for (const State& state : program_.states) {
      if (std::ranges::find(state.on, id) == state.on.end()) continue;
      if (found != nullptr && found->stay != state.stay) return nullptr;
      found = &state;
    }
    return found;
  }

  std::string stay_after(RoutineId id) {
    if (const State* const state = only_stay_after(id)) return stay_in(*state);
    for (const State& state : program_.states) {
      if (!state.is_final || &state == &program_.states.back()) stay_in(state);
    }
    may_stay_ = true;
    return "goto stay;";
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

  void write_routine(RoutineId id, const std::string& use) {
    const Routine& routine = program_.routines[id];
    body_ += fmt::format("routine_{}:  // {:?}\n", id, use);
    std::set<uint32_t> targets;  // Jumps only go forward.
    for (uint32_t at = 0; at < routine.instruction_count; ++at) {
      if (targets.contains(at)) body_ += fmt::format("routine_{}_at_{}:\n", id, at);
      const auto instruction = Instruction::from_word(routine.words[at]);
      if (instruction.op >= Op::kCountMove) {
        write_control(id, instruction);
        continue;
      }
      const bool is_jump = instruction.op >= Op::kRequireLess;
      const std::string out = is_jump ? "" : operand(routine, instruction.out);
      const std::string value = fmt::format(
          fmt::runtime(expression_for(instruction.op)), fmt::arg("out", out),
          fmt::arg("a", operand(routine, instruction.a)), fmt::arg("b", operand(routine, instruction.b)));
      if (is_jump) {
        line("if (!({})) goto routine_{}_at_{};", value, id, *targets.insert(instruction.out.bits).first);
      } else {
        line("{} = {};", out, value);
      }
    }
  }

  void write_control(RoutineId id, Instruction instruction) {
    const auto end = [](std::string_view outcome) {
      return fmt::format("return {{state, 0, Outcome::{}, moves}};", outcome);
    };
    if (instruction.op == Op::kCountMove) {
      line("if (moves == limits::kMoves) {}", end("kFaulted"));
      return line("++moves;");
    }
    if (instruction.op == Op::kNoMatch) return line("{}", end("kNoMatch"));
    if (instruction.op == Op::kRest) return line("{}", end("kEntered"));
    if (instruction.op == Op::kRemain) return line("{}", end("kRemained"));

    line("note_rule(moves, {});", instruction.b.bits);
    line("++rules;");
    if (instruction.op == Op::kStay) return line("{}", stay_after(id));
    const State& target = program_.states[instruction.out.bits];
    line("state = {};", instruction.out.bits);
    line("frame[bytecode::kPending] = 0;");
    line("{}", jump_to(target.enter, "entering " + target.name));
  }

  const Program& program_;
  std::string body_;
  std::vector<std::pair<RoutineId, std::string>> reached_;  // Each with its first use, for a comment.
  std::set<RoutineId> seen_;
  std::set<uint32_t> temporaries_;
  bool may_stay_ = false;
};

}  // namespace

std::string cpp_function(const Program& program, std::string_view name, std::span<const uint16_t> routes) {
  return FunctionWriter(program).write(name, routes);
}

std::string cpp_literal(int64_t number) {
  return number == INT64_MIN ? "int64_t{INT64_MIN}" : fmt::format("int64_t{{{}}}", number);
}

}  // namespace agentgpu::program

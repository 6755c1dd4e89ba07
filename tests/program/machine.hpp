// Runs one routine at a time, so that a test can say what compiled code does and how long it is.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "device/rules/arithmetic.hpp"
#include "device/rules/bytecode.hpp"
#include "program/compile.hpp"

namespace agentgpu::program::test {

using bytecode::Op;

inline constexpr shm::Key kKey = {0x1234'5678'9ABC'DEF0, 0x0FED'CBA9'8765'4321};
inline constexpr uint32_t kHistory = 3;

inline int64_t compute(Op op, int64_t a, int64_t b) {
  switch (op) {
    case Op::kMove: return a;
    case Op::kAdd: return arithmetic::add(a, b);
    case Op::kSubtract: return arithmetic::subtract(a, b);
    case Op::kMultiply: return arithmetic::multiply(a, b);
    case Op::kDivide: return arithmetic::divide(a, b);
    case Op::kRemainder: return arithmetic::remainder(a, b);
    case Op::kShiftLeft: return arithmetic::shift_left(a, b);
    case Op::kShiftRight: return arithmetic::shift_right(a, b);
    case Op::kLess:
    case Op::kRequireLess: return static_cast<int64_t>(a < b);
    case Op::kLessEqual:
    case Op::kRequireLessEqual: return static_cast<int64_t>(a <= b);
    case Op::kEqual:
    case Op::kRequireEqual: return static_cast<int64_t>(a == b);
    case Op::kNotEqual:
    case Op::kRequireNotEqual: return static_cast<int64_t>(a != b);
    case Op::kBitAnd: return a & b;
    case Op::kBitXor: return a ^ b;
    case Op::kBitOr: return a | b;
    case Op::kAnd: return static_cast<int64_t>(a != 0 && b != 0);
    case Op::kOr: return static_cast<int64_t>(a != 0 || b != 0);
    case Op::kMin: return arithmetic::min(a, b);
    case Op::kMax: return arithmetic::max(a, b);
    case Op::kOnlyIf: return a != 0 ? b : 0;
    case Op::kTally: return arithmetic::add(a, b != 0 ? 1 : 0);
    case Op::kRandom: return arithmetic::random(a, b, kKey, kHistory);
    default: FAIL("not an operator"); return 0;
  }
}

struct Machine {
  explicit Machine(const std::string& text) : program(compile(text, "test.toml")) {
    for (const Var& var : program.vars) vars.push_back(var.first_value);
  }

  // Returns the instruction that ends the routine.
  bytecode::Instruction run(RoutineId id) {
    std::vector<int64_t> words = program.routines.at(id).words;
    const auto at = [&](bytecode::Operand operand) -> int64_t& {
      if (operand.space() == bytecode::kFrame) return frame.at(operand.offset());
      if (operand.space() == bytecode::kConstant) return words.at(operand.offset());
      const auto found = std::ranges::find_if(program.vars, [&](const Var& var) {
        return var.is_setting == (operand.space() == bytecode::kSetting) && var.word == operand.offset();
      });
      return vars.at(found - program.vars.begin());
    };
    for (size_t next = 0;;) {
      const auto [op, out, a, b] = bytecode::Instruction::from_word(words.at(next++));
      if (op >= Op::kGoto) return {op, out, a, b};
      if (op == Op::kMoveIf) {
        if (at(a) != 0) at(out) = at(b);
      } else if (op < Op::kRequireLess) {
        at(out) = compute(op, at(a), at(b));
      } else if (op != Op::kCountMove && compute(op, at(a), at(b)) == 0) {
        next = out.bits;
      }
    }
  }

  // The rules for the first declared event.
  [[nodiscard]] RoutineId on(size_t state = 0) const {
    return program.states.at(state).on.at(bytecode::kBuiltinEvents);
  }
  [[nodiscard]] uint32_t length(RoutineId id) const { return program.routines.at(id).instruction_count; }

  Program program;
  std::vector<int64_t> vars;  // As declared, with the settings.
  std::vector<int64_t> frame = std::vector<int64_t>(bytecode::kFrameWords);
};

// Nine lines; what follows them is in state `s`.
inline const std::string kHead = R"(name = "p"
start = "s"
[vars]
a = 7
b = -3
c = 0
[events]
go = ["tokens", "cost"]
[states.s]
)";

// The body starts on line 12.
inline std::string with_rule(const std::string& body) {
  return kHead + "[[states.s.rules]]\non = \"go\"\n" + body + "\n";
}

inline std::string with_expression(const std::string& text) {
  return with_rule("set.c = '''" + text + "'''");
}

inline std::string repeat(const std::string& text, size_t times) {
  std::string all;
  for (size_t i = 0; i < times; ++i) all += text;
  return all;
}

// The texts that `make` gives for 0 to `count` - 1, joined.
std::string numbered(size_t count, const auto& make) {
  std::string all;
  for (size_t i = 0; i < count; ++i) all += make(std::to_string(i));
  return all;
}

inline void check_refused(const std::string& text, uint32_t line, const std::string& part) {
  try {
    compile(text, "test.toml");
    FAIL_CHECK("accepted; wanted: ", part);
  } catch (const Error& error) {
    INFO(error.cause(), "; wanted: ", part);
    CHECK(error.line() == line);
    CHECK(error.cause().find(part) != std::string::npos);
  }
}

}  // namespace agentgpu::program::test

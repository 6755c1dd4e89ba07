// The bytecode: three-address instructions over a session's vars and settings, a step's frame and constants.
// A setting is a var that no rule sets. Sessions share those (shared_settings.hpp), so they are numbered
// apart.
//
// A routine is an array of 64-bit words, instructions first and constants after them. It refers to
// nothing outside itself but vars and states by their number in the program, so equal rules compile
// to equal words and share a route. Branches only go forward.
//
//   routine          runs                                   ends in
//   a program's open once, to work out the deadline         kGoto
//   a state's on     for one event: the rules, in order     kGoto, kStay or kNoMatch
//   a state's enter  after kGoto: count, automatic rules,   kGoto or kRest
//                    then args or report, and timeout
//   a state's stay   after kStay: automatic rules, then     kGoto or kRemain
//                    the report
#pragma once

#include <cstdint>

#include "shm/limits.hpp"

namespace agentgpu::bytecode {

enum class Op : uint16_t {
  kMove,    // out = a
  kMoveIf,  // out = a != 0 ? b : out

  // out = a OP b, with the language's meaning.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kRemainder,
  kShiftLeft,
  kShiftRight,
  kLess,
  kLessEqual,
  kEqual,
  kNotEqual,
  kBitAnd,
  kBitXor,
  kBitOr,
  kAnd,
  kOr,
  kMin,
  kMax,
  kOnlyIf,  // out = a != 0 ? b : 0
  kTally,   // out = a + (b != 0)
  kRandom,  // out = random(a), where b is the salt of this place in the program.

  // Go on if a OP b; otherwise jump to instruction `out`.
  kRequireLess,
  kRequireLessEqual,
  kRequireEqual,
  kRequireNotEqual,

  kCountMove,  // Starts an automatic rule's action. Faults the session if that is one move too many.

  // For these two, `b.bits` is the rule's place among those that the routine tries.
  kGoto,     // Enter state `out` of the program, with `pending` at 0.
  kStay,     // A rule has run and the session stays.
  kNoMatch,  // No rule matched.
  kRest,     // The step ends in a state that it entered.
  kRemain,   // The step ends where it began.
};

enum Space : uint16_t { kVar, kSetting, kFrame, kConstant };

// The words of a step's frame.
enum Frame : uint16_t {
  kPending,  // `enter` writes the call's count here, and not below 0.
  kIndex,
  kAge,
  kTimeoutMs,   // Written by `enter`, if the state has a timeout.
  kDeadlineMs,  // Written by `open`, if the program has a deadline.
  kFirstField,
  kFirstArg = kFirstField + limits::kFields,  // Written by `enter` and, for a report, by `stay`.
  kFirstTemporary = kFirstArg + limits::kArgs,
  kFrameWords = kFirstTemporary + limits::kVars + 2 * limits::kExpressionDepth + 8,
};

// Behind a frame, out of a program's reach, are the step's `RuleProgress` and a trail of its first rules.
inline constexpr uint32_t kTrailRules = 8;
enum Trail : uint16_t { kProgress = kFrameWords, kFirstRule, kTrailEnd = kFirstRule + kTrailRules };

// One range of numbers for all four spaces, so that a strip finds a column with a shift. A constant's offset
// counts words from the routine's start.
struct Operand {
  static constexpr uint32_t kSettingStart = limits::kVars;
  static constexpr uint32_t kFrameStart = kSettingStart + limits::kVars;
  static constexpr uint32_t kConstantStart = kFrameStart + kTrailEnd;
  static_assert(kConstantStart + limits::kRoutineWords <= 1 << 16);

  uint16_t bits = 0;

  static constexpr uint32_t start_of(Space space) {
    return space == kConstant ? kConstantStart : space * limits::kVars;
  }
  static constexpr Operand of(Space space, uint32_t offset) {
    return {static_cast<uint16_t>(start_of(space) + offset)};
  }
  [[nodiscard]] constexpr Space space() const {
    return bits >= kConstantStart  ? kConstant
           : bits >= kFrameStart   ? kFrame
           : bits >= kSettingStart ? kSetting
                                   : kVar;
  }
  [[nodiscard]] constexpr uint32_t offset() const { return bits - start_of(space()); }
  friend constexpr bool operator==(Operand, Operand) = default;
};

struct Instruction {
  Op op;
  Operand out;  // A jump keeps its plain target in `out.bits`.
  Operand a;
  Operand b;

  static constexpr Instruction from_word(int64_t word) {
    const auto part = [word](int i) { return static_cast<uint16_t>(word >> (16 * i)); };
    return {static_cast<Op>(part(0)), {part(1)}, {part(2)}, {part(3)}};
  }
  [[nodiscard]] constexpr int64_t to_word() const {
    return static_cast<int64_t>(static_cast<uint64_t>(op) | uint64_t{out.bits} << 16 |
                                uint64_t{a.bits} << 32 | uint64_t{b.bits} << 48);
  }
};

// The built-in events come first among every program's.
// In an amount or a claim, the second is called `wake`.
enum BuiltinEvent : uint16_t { kTimeoutEvent, kDeadlineEvent, kBuiltinEvents };

}  // namespace agentgpu::bytecode

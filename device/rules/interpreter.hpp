// Runs verified bytecode, from a step's first rule to the state where it rests.
//
// It decodes and steers, and leaves the data to its `Lanes`: `ScalarRunner` for one step, which is what each
// lane of a GPU runs, or a strip's vectors (strip.cpp).
#pragma once

#include "device/marks.hpp"
#include "device/rules/frame.hpp"
#include "device/sessions/session.hpp"

namespace agentgpu::device {

// Where steps are that have gone the same way.
struct Path {
  const int64_t* routine;
  const int64_t* next;
  uint32_t state;
  uint16_t moves;
  uint16_t rules;  // That have run to their end.

  friend constexpr bool operator==(const Path&, const Path&) = default;
};

template <typename Lanes>
class Interpreter {
 public:
  AGENTGPU_LANE Interpreter(const TablesView& tables, Lanes& lanes, bool keeps_trail)
      : tables_(tables), lanes_(lanes), keeps_trail_(keeps_trail) {}

  [[nodiscard]] AGENTGPU_LANE Path start(RuleProgress progress) const {
    mark<Mark::kInterpretedRoute>();
    const int64_t* const routine = tables_.code + tables_.route_code[progress.route];
    return {routine, routine, progress.state, 0, 0};
  }

  // Until the lanes' steps end, or the lanes put them off.
  // NOLINTNEXTLINE(readability-function-cognitive-complexity): it is one flat table.
  AGENTGPU_LANE void follow(Path path) const {
    using enum bytecode::Op;
    for (;;) {
      const auto instruction = bytecode::Instruction::from_word(*path.next++);
      // These two take whole vectors as well as numbers.
      const auto compute = [&](auto operation) { lanes_.compute(path, instruction, operation); };
      const auto require = [&](auto holds) {
        if (!lanes_.require(path, instruction, holds)) path.next = path.routine + instruction.out.bits;
      };
      const auto compute_singly = [&](auto operation) {
        lanes_.compute_singly(path, instruction, [&](I x, I y, const Session&) { return operation(x, y); });
      };
      switch (instruction.op) {
        case kMove: lanes_.move(path, instruction); break;
        case kMoveIf: lanes_.move_if(path, instruction); break;
        case kAdd: compute([](auto x, auto y) { return Lanes::add(x, y); }); break;
        case kSubtract: compute([](auto x, auto y) { return Lanes::subtract(x, y); }); break;
        case kMultiply: compute_singly([](I x, I y) { return arithmetic::multiply(x, y); }); break;
        case kDivide: compute_singly([](I x, I y) { return arithmetic::divide(x, y); }); break;
        case kRemainder: compute_singly([](I x, I y) { return arithmetic::remainder(x, y); }); break;
        case kShiftLeft: compute_singly([](I x, I y) { return arithmetic::shift_left(x, y); }); break;
        case kShiftRight: compute_singly([](I x, I y) { return arithmetic::shift_right(x, y); }); break;
        case kLess: compute([](auto x, auto y) { return x < y ? I{1} : I{0}; }); break;
        case kLessEqual: compute([](auto x, auto y) { return x <= y ? I{1} : I{0}; }); break;
        case kEqual: compute([](auto x, auto y) { return x == y ? I{1} : I{0}; }); break;
        case kNotEqual: compute([](auto x, auto y) { return x != y ? I{1} : I{0}; }); break;
        case kBitAnd: compute([](auto x, auto y) { return x & y; }); break;
        case kBitXor: compute([](auto x, auto y) { return x ^ y; }); break;
        case kBitOr: compute([](auto x, auto y) { return x | y; }); break;
        case kAnd: compute([](auto x, auto y) { return (x != 0 ? y : x) != 0 ? I{1} : I{0}; }); break;
        case kOr: compute([](auto x, auto y) { return (x | y) != 0 ? I{1} : I{0}; }); break;
        case kMin: compute([](auto x, auto y) { return arithmetic::min(x, y); }); break;
        case kMax: compute([](auto x, auto y) { return arithmetic::max(x, y); }); break;
        case kOnlyIf: compute([](auto x, auto y) { return x != 0 ? y : x; }); break;
        case kTally: compute([](auto x, auto y) { return Lanes::add(x, y != 0 ? I{1} : I{0}); }); break;
        case kRandom:
          lanes_.compute_singly(path, instruction, [&](I bound, I salt, const Session& session) {
            return arithmetic::random(bound, salt, session.key, session.history + path.rules);
          });
          break;
        case kRequireLess: require([](auto x, auto y) { return x < y; }); break;
        case kRequireLessEqual: require([](auto x, auto y) { return x <= y; }); break;
        case kRequireEqual: require([](auto x, auto y) { return x == y; }); break;
        case kRequireNotEqual: require([](auto x, auto y) { return x != y; }); break;
        case kCountMove:
          if (path.moves == limits::kMoves) return end(path, Outcome::kFaulted);
          ++path.moves;
          break;
        case kGoto:
        case kStay:
          end_rule(path, instruction);
          if (lanes_.put_off(path)) return;
          break;
        case kNoMatch: return end(path, Outcome::kNoMatch);
        case kRest: return end(path, Outcome::kEntered);
        case kRemain: return end(path, Outcome::kRemained);
      }
    }
  }

 private:
  using I = int64_t;

  AGENTGPU_LANE void end_rule(Path& path, bytecode::Instruction instruction) const {
    if (keeps_trail_ && path.moves < bytecode::kTrailRules)
      lanes_.fill(bytecode::kFirstRule + path.moves, instruction.b.bits);
    ++path.rules;
    const bool enters = instruction.op == bytecode::Op::kGoto;
    if (enters) {
      path.state = tables_.states[path.state].first_state + instruction.out.bits;
      lanes_.fill(bytecode::kPending, 0);
    }
    const StateEntry& state = tables_.states[path.state];
    path.next = path.routine = tables_.code + (enters ? state.enter : state.stay);
  }

  AGENTGPU_LANE void end(const Path& path, Outcome outcome) const {
    lanes_.end({path.state, 0, outcome, static_cast<uint8_t>(path.moves)});
  }

  const TablesView& tables_;
  Lanes& lanes_;
  bool keeps_trail_;
};

// The lanes of one step, whose vars stay in its session's record.
template <uint32_t Stride>
class ScalarRunner {
 public:
  [[gnu::flatten]] static AGENTGPU_RARE void run(const TablesView& tables, Frame<Stride> frame,
                                                 Session& session, const int64_t* settings,
                                                 bool keeps_trail) {
    ScalarRunner alone(frame, session, settings);
    const Interpreter<ScalarRunner> interpreter(tables, alone, keeps_trail);
    interpreter.follow(interpreter.start(RuleProgress::from_word(frame[bytecode::kProgress])));
  }

  static constexpr int64_t add(int64_t a, int64_t b) { return arithmetic::add(a, b); }
  static constexpr int64_t subtract(int64_t a, int64_t b) { return arithmetic::subtract(a, b); }

  AGENTGPU_LANE void move(const Path& path, bytecode::Instruction instruction) const {
    place(instruction.out) = value(path, instruction.a);
  }
  AGENTGPU_LANE void move_if(const Path& path, bytecode::Instruction instruction) const {
    int64_t& out = place(instruction.out);
    const int64_t chosen = value(path, instruction.b);
    out = value(path, instruction.a) != 0 ? chosen : out;
  }
  template <typename Operation>
  AGENTGPU_LANE void compute(const Path& path, bytecode::Instruction instruction, Operation operation) const {
    place(instruction.out) = operation(value(path, instruction.a), value(path, instruction.b));
  }
  template <typename Operation>
  AGENTGPU_LANE void compute_singly(const Path& path, bytecode::Instruction instruction,
                                    Operation operation) const {
    compute(path, instruction, [&](int64_t a, int64_t b) { return operation(a, b, session_); });
  }
  // Whether any lane passed. Only those go on.
  template <typename Test>
  [[nodiscard]] AGENTGPU_LANE bool require(const Path& path, bytecode::Instruction instruction,
                                           Test holds) const {
    return holds(value(path, instruction.a), value(path, instruction.b));
  }
  AGENTGPU_LANE void fill(uint32_t word, int64_t number) const { frame_[word] = number; }
  AGENTGPU_LANE void end(RuleProgress progress) const { fill(bytecode::kProgress, progress.to_word()); }
  // Between two routines: whether the lanes would rather come back to this path later.
  static constexpr bool put_off(const Path& /*path*/) { return false; }

 private:
  AGENTGPU_LANE ScalarRunner(Frame<Stride> frame, Session& session, const int64_t* settings)
      : frame_(frame), session_(session), settings_(settings) {}

  [[nodiscard]] AGENTGPU_LANE int64_t& place(bytecode::Operand operand) const {
    using bytecode::Operand;
    return operand.bits < Operand::kFrameStart ? session_.words()[operand.bits]
                                               : frame_[operand.bits - Operand::kFrameStart];
  }
  [[nodiscard]] AGENTGPU_LANE int64_t value(const Path& path, bytecode::Operand operand) const {
    using bytecode::Operand;
    if (operand.space() == bytecode::kConstant) return path.routine[operand.bits - Operand::kConstantStart];
    return operand.space() == bytecode::kSetting ? settings_[operand.bits - Operand::kSettingStart]
                                                 : place(operand);
  }

  Frame<Stride> frame_;
  Session& session_;
  const int64_t* settings_;
};

}  // namespace agentgpu::device

// The verifier, on programs that the compiler would not emit.
#include "program/verify.hpp"

#include "tests/program/machine.hpp"

namespace agentgpu::program::test {
namespace {

using bytecode::Instruction;
using bytecode::Operand;

constexpr Operand setting(uint32_t number) { return Operand::of(bytecode::kSetting, number); }
constexpr Operand var(uint32_t number) { return Operand::of(bytecode::kVar, number); }
constexpr Operand frame(uint32_t word) { return Operand::of(bytecode::kFrame, word); }
constexpr Operand constant(uint32_t word) { return Operand::of(bytecode::kConstant, word); }
constexpr Operand kTemporary = frame(bytecode::kFirstTemporary);

constexpr Instruction plain(Op op, uint16_t target = 0) { return {op, {target}, var(0), var(0)}; }
constexpr Instruction move(Operand out, Operand a = var(0)) { return {Op::kMove, out, a, var(0)}; }
constexpr Instruction jump(uint16_t target) { return plain(Op::kRequireLess, target); }

enum class Kind : uint8_t { kOpen, kOn, kEnter, kStay };

Program sound() {
  return compile("deadline = 9\n" + kHead +
                     "call = 'f'\nargs.n = 1\ntimeout = 5\n[[rules]]\non = 'timeout'\nset = {a = 1, b = "
                     "1}\n[[rules]]\non = 'deadline'",
                 "");
}

// The sound program with one routine replaced.
Program with(Kind kind, const std::vector<Instruction>& code, const std::vector<int64_t>& constants = {}) {
  Program program = sound();
  State& state = program.states[0];
  const std::array places = {&program.open, &state.on[bytecode::kBuiltinEvents], &state.enter, &state.stay};
  *places.at(static_cast<size_t>(kind)) = static_cast<RoutineId>(program.routines.size());
  Routine& routine = program.routines.emplace_back();
  routine.instruction_count = static_cast<uint32_t>(code.size());
  for (const Instruction& instruction : code) routine.words.push_back(instruction.to_word());
  routine.words.insert(routine.words.end(), constants.begin(), constants.end());
  return program;
}

void check_unsound(const Program& program, const char* cause) {
  CHECK_THROWS_WITH_AS(verify(program), doctest::Contains(cause), Unsound);
}

void check_unsound_after(void (*corrupt)(Program&), const char* cause) {
  Program program = sound();
  corrupt(program);
  check_unsound(program, cause);
}

constexpr Instruction kStay = plain(Op::kStay);
constexpr Instruction kRest = plain(Op::kRest);
constexpr Instruction kSetArg = move(frame(bytecode::kFirstArg));
constexpr Instruction kSetTimeout = move(frame(bytecode::kTimeoutMs));

}  // namespace

TEST_CASE("sound routines that the compiler did not write pass") {
  CHECK_NOTHROW(verify(with(Kind::kOn, {move(kTemporary), jump(3), move(var(1), kTemporary), kStay})));
  CHECK_NOTHROW(verify(with(Kind::kOn, {move(var(0), frame(bytecode::kFirstField + 1)), kStay})));
  CHECK_NOTHROW(verify(with(Kind::kEnter, {kSetArg, kSetTimeout, kRest})));
  CHECK_NOTHROW(verify(with(Kind::kStay, {plain(Op::kCountMove), plain(Op::kGoto, 1)})));
}

TEST_CASE("operations and operands must exist") {
  check_unsound(with(Kind::kOn, {plain(static_cast<Op>(static_cast<int>(Op::kRemain) + 1))}),
                "unknown operation");
  for (const Operand bad :
       {var(2), setting(1), frame(bytecode::kFrameWords), constant(1), constant(3), Operand{UINT16_MAX}}) {
    check_unsound(with(Kind::kOn, {move(var(0), bad), kStay}, {5}), "out of bounds");
    check_unsound(with(Kind::kOn, {move(bad), kStay}, {5}), "out of bounds");
    check_unsound(with(Kind::kOn, {{Op::kMove, var(0), var(0), bad}, kStay}, {5}), "out of bounds");
  }
}

TEST_CASE("what a routine is given stays as it is") {
  check_unsound(with(Kind::kOn, {move(constant(2)), kStay}, {5}), "a constant is written");
  for (const auto word : {bytecode::kIndex, bytecode::kAge, bytecode::kFirstField, bytecode::kDeadlineMs}) {
    check_unsound(with(Kind::kOn, {move(frame(word)), kStay}), "read-only");
    check_unsound(with(Kind::kEnter, {move(frame(word)), kSetArg, kSetTimeout, kRest}), "read-only");
  }
  check_unsound(with(Kind::kOn, {move(frame(bytecode::kPending), constant(2)), kStay}, {1}), "read-only");
}

TEST_CASE("every path goes forward to an end of its kind") {
  check_unsound(with(Kind::kOn, {}), "instruction count");
  check_unsound(with(Kind::kOn, {jump(0), kStay}), "forward");
  check_unsound(with(Kind::kOn, {jump(2), kStay}, {kStay.to_word()}), "leaves the instructions");
  check_unsound(with(Kind::kOn, {move(var(0))}, {kStay.to_word()}), "leaves the instructions");
  check_unsound(with(Kind::kOn, {kStay, kStay}), "can't be reached");
  check_unsound(with(Kind::kOn, {plain(Op::kGoto, 2)}), "leaves the program");
  check_unsound(with(Kind::kOn, {kRest}), "kind of routine");
  check_unsound(with(Kind::kOn, {plain(Op::kCountMove), kStay}), "kind of routine");
  check_unsound(with(Kind::kOpen, {kStay}), "kind of routine");
  check_unsound(with(Kind::kEnter, {plain(Op::kRemain)}), "kind of routine");
  check_unsound(with(Kind::kStay, {kRest}), "kind of routine");
}

TEST_CASE("no frame word is read before it is written, on any path") {
  const char* const unwritten = "read before it is written";
  check_unsound(with(Kind::kOn, {jump(2), move(kTemporary), move(var(0), kTemporary), kStay}), unwritten);
  check_unsound(with(Kind::kOn, {{Op::kMoveIf, kTemporary, var(0), var(0)}, kStay}), unwritten);
  check_unsound(with(Kind::kOn, {move(var(0), frame(bytecode::kFirstField + 2)), kStay}), unwritten);
  check_unsound(with(Kind::kStay, {move(kTemporary, frame(bytecode::kFirstField)), plain(Op::kRemain)}),
                unwritten);
  check_unsound(with(Kind::kEnter, {jump(2), kSetArg, kSetTimeout, kRest}), "not written");
  check_unsound(with(Kind::kEnter, {kSetArg, kRest}), "not written");
  check_unsound(with(Kind::kOpen, {plain(Op::kGoto)}), "deadline is not written");
}

TEST_CASE("a step that stays writes all of a report, and no args") {
  Program program = compile(kHead + "report.n = 'a'", "");
  program.states[0].stay = program.states[1].stay;
  check_unsound(program, "report is not written");
  check_unsound(with(Kind::kStay, {kSetArg, plain(Op::kRemain)}), "read-only");
}

TEST_CASE("an ignored event changes nothing, and every automatic move counts") {
  check_unsound(with(Kind::kOn, {move(setting(0)), kStay}), "a setting is written");
  check_unsound(with(Kind::kOn, {jump(2), move(var(1)), plain(Op::kNoMatch)}), "no rule runs");
  check_unsound(with(Kind::kStay, {jump(2), plain(Op::kCountMove), plain(Op::kGoto)}), "not counted");
  check_unsound(with(Kind::kStay, {move(var(1)), plain(Op::kCountMove), plain(Op::kGoto)}), "not counted");
  check_unsound(with(Kind::kEnter, {plain(Op::kGoto)}), "not counted");
}

TEST_CASE("a count stays within what the session has room for") {
  const Operand pending = frame(bytecode::kPending);
  const auto counting = [](Instruction count, int64_t number) {
    return with(Kind::kEnter, {count, kSetArg, kSetTimeout, kRest}, {number});
  };
  check_unsound(counting(move(pending), 0), "negative");
  check_unsound(counting(move(pending, constant(4)), -1), "negative");
  check_unsound(counting(move(pending, constant(4)), 2), "room for");
  check_unsound(counting({Op::kMax, pending, var(0), constant(4)}, 0), "room for");
}

TEST_CASE("the declarations must fit the tables") {
  check_unsound_after([](Program& p) { p.open = kNoRules; }, "missing");
  check_unsound_after([](Program& p) { p.routines[0].instruction_count = 99; }, "instruction count");
  check_unsound_after([](Program& p) { p.routines[0].words.resize(limits::kRoutineWords + 1); }, "too long");
  check_unsound_after([](Program& p) { p.name = std::string(64, 'x'); }, "catalog");
  check_unsound_after([](Program& p) { p.events[0].name.clear(); }, "catalog");
  check_unsound_after([](Program& p) { p.vars[1].word = 0; }, "out of place");
  check_unsound_after([](Program& p) { p.vars.resize(limits::kVars + 1); }, "too many vars");
  check_unsound_after([](Program& p) { p.events[0].fields.resize(9, "f"); }, "too many fields");
  check_unsound_after([](Program& p) { p.needs.resize(limits::kNeeds + 1); }, "too many needs");
  check_unsound_after([](Program& p) { p.needs = {{.amount = 1, .size = 0, .used = 0}}; },
                      "a need has a var");
  check_unsound_after([](Program& p) { p.needs = {{.amount = 0, .size = 1, .used = 0}}; },
                      "a need has a var");
  check_unsound_after([](Program& p) { p.needs = {{.amount = 0, .size = 0, .used = 2}}; },
                      "a need has a var");
  check_unsound_after([](Program& p) { p.states.pop_back(); }, "faulted");
  check_unsound_after([](Program& p) { p.states[0].on.pop_back(); }, "each event");
  check_unsound_after([](Program& p) { p.states[0].effect.clear(); }, "too many copies");
  check_unsound_after([](Program& p) { p.states[0].is_final = true; }, "final state waits");
  check_unsound_after([](Program& p) { p.states[1].on = p.states[0].on; }, "final state has rules");
  check_unsound_after([](Program& p) { p.states[1].times_delivery = true; }, "timeout from delivery");
}

}  // namespace agentgpu::program::test

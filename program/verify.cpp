#include "program/verify.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bitset>
#include <optional>

#include "device/rules/bytecode.hpp"

namespace agentgpu::program {
namespace {

using bytecode::Instruction;
using bytecode::Op;
using bytecode::Operand;
using Words = std::bitset<bytecode::kFrameWords>;

void require(bool holds, std::string_view otherwise) {
  if (!holds) throw Unsound(fmt::format("unsound program: {}", otherwise));
}

Words words(size_t first, size_t count = 1) { return ~(Words().set() << count) << first; }

constexpr uint64_t bit(Op op) { return uint64_t{1} << static_cast<uint32_t>(op); }
static_assert(bit(Op::kRemain) != 0, "the last one has a bit too");

// What a routine does, whoever uses it. Each is walked once, however many states share it.
struct Summary {
  uint64_t ops = 0;                    // A bit for each that occurs.
  Words needed;                        // Read on some path before being written.
  Words written;                       // On some path.
  Words at_rest = Words().set();       // Written on every path to kRest or kRemain.
  Words at_goto = Words().set();       // Likewise, to kGoto.
  bool acts_without_counting = false;  // A path writes a var or reaches kGoto before kCountMove.
  int64_t pending_max = 0;
};

// What is known on arriving at an instruction.
struct Flow {
  Words written;           // On every path.
  bool counted = false;    // On every path.
  bool wrote_var = false;  // On some path.
};

// Jumps only go forward, so one pass in order sees all ways into an instruction before the instruction.
class Walk {
 public:
  Walk(const Routine& routine, const Program& program)
      : routine_(routine), program_(program), settings_(setting_count(program)) {}

  Summary summarize() && {
    require(routine_.words.size() <= limits::kRoutineWords, "a routine is too long");
    require(routine_.instruction_count >= 1 && routine_.instruction_count <= routine_.words.size(),
            "a routine's instruction count is out of range");
    arrivals_.resize(routine_.instruction_count);
    arrivals_[0] = Flow();
    for (size_t at = 0; at < arrivals_.size(); ++at) {
      require(arrivals_[at].has_value(), "an instruction can't be reached");
      visit(at, arrivals_[at].value_or(Flow()));
    }
    return summary_;
  }

 private:
  void visit(size_t at, Flow flow) {
    const Instruction instruction = Instruction::from_word(routine_.words[at]);
    require(instruction.op <= Op::kRemain, "an unknown operation");
    summary_.ops |= bit(instruction.op);
    if (instruction.op >= Op::kGoto) return end(instruction, flow);

    // Checked for every other operation, so that the interpreter may fetch before it knows which.
    read(instruction.a, flow);
    read(instruction.b, flow);
    if (instruction.op == Op::kCountMove) {
      flow.counted = true;
    } else if (instruction.op >= Op::kRequireLess) {
      require(instruction.out.bits > at, "a jump does not go forward");
      arrive(instruction.out.bits, flow);
    } else {
      if (instruction.op == Op::kMoveIf) read(instruction.out, flow);
      write(instruction, flow);
    }
    arrive(at + 1, flow);
  }

  void arrive(size_t at, const Flow& flow) {
    require(at < arrivals_.size(), "a path leaves the instructions");
    const Flow known = arrivals_[at].value_or(flow);
    arrivals_[at] = {known.written & flow.written, known.counted && flow.counted,
                     known.wrote_var || flow.wrote_var};
  }

  [[nodiscard]] bool is_in_bounds(Operand operand) const {
    switch (operand.space()) {
      case bytecode::kVar: return operand.offset() < program_.vars.size() - settings_;
      case bytecode::kSetting: return operand.offset() < settings_;
      case bytecode::kFrame: return operand.offset() < bytecode::kFrameWords;
      case bytecode::kConstant:
        return operand.offset() >= routine_.instruction_count && operand.offset() < routine_.words.size();
    }
    return false;
  }

  void read(Operand operand, const Flow& flow) {
    require(is_in_bounds(operand), "an operand is out of bounds");
    if (operand.space() == bytecode::kFrame && !flow.written[operand.offset()]) {
      summary_.needed.set(operand.offset());
    }
  }

  void write(const Instruction& instruction, Flow& flow) {
    const Operand out = instruction.out;
    require(is_in_bounds(out), "a result is out of bounds");
    require(out.space() != bytecode::kConstant, "a constant is written");
    require(out.space() != bytecode::kSetting, "a setting is written");
    if (out.space() == bytecode::kVar) {
      flow.wrote_var = true;
      summary_.acts_without_counting |= !flow.counted;
      return;
    }
    flow.written.set(out.offset());
    summary_.written.set(out.offset());
    if (out.offset() == bytecode::kPending) bound_pending(instruction);
  }

  // A session's record has room for only so many answers.
  void bound_pending(const Instruction& instruction) {
    const bool is_exact = instruction.op == Op::kMove;
    const Operand least = is_exact ? instruction.a : instruction.b;
    require((is_exact || instruction.op == Op::kMax) && least.space() == bytecode::kConstant &&
                routine_.words[least.offset()] >= 0,
            "pending may be negative");
    summary_.pending_max =
        std::max(summary_.pending_max, is_exact ? routine_.words[least.offset()] : INT64_MAX);
  }

  void end(const Instruction& instruction, const Flow& flow) {
    if (instruction.op == Op::kGoto) {
      require(instruction.out.bits < program_.states.size(), "a goto leaves the program");
      summary_.at_goto &= flow.written;
      summary_.acts_without_counting |= !flow.counted;
    } else if (instruction.op != Op::kStay) {
      require(!flow.wrote_var, "a var is written though no rule runs");
      if (instruction.op != Op::kNoMatch) summary_.at_rest &= flow.written;
    }
  }

  const Routine& routine_;
  const Program& program_;
  size_t settings_;
  std::vector<std::optional<Flow>> arrivals_;
  Summary summary_;
};

void check_name(const std::string& name) {
  require(!name.empty() && name.size() <= limits::kNameBytes && name.find('\0') == std::string::npos,
          "a name does not fit the catalog");
}

void check_names(const std::vector<std::string>& names, size_t limit) {
  require(names.size() <= limit, "too many fields or args");
  std::ranges::for_each(names, check_name);
}

class Verifier {
 public:
  explicit Verifier(const Program& program) : program_(program) {}

  void verify() {
    check_declarations();
    for (const Routine& routine : program_.routines)
      summaries_.push_back(Walk(routine, program_).summarize());
    const Summary& open = use(program_.open, bit(Op::kGoto), {}, words(bytecode::kDeadlineMs));
    require(!program_.has_deadline || open.at_goto[bytecode::kDeadlineMs], "the deadline is not written");
    for (const State& state : program_.states) {
      check_shape(state);
      check_enter_and_stay(state);
      check_on(state);
    }
  }

 private:
  // Checks a routine against what its caller allows and provides, beyond what all routines get.
  const Summary& use(RoutineId id, uint64_t control, Words readable, Words writable) {
    constexpr uint64_t kPlainOps = bit(Op::kCountMove) - 1;
    static const Words always_set =
        words(bytecode::kPending) | words(bytecode::kIndex) | words(bytecode::kAge);
    static const Words temporaries = Words().set() << bytecode::kFirstTemporary;

    require(id < summaries_.size(), "a routine is missing");
    const Summary& summary = summaries_[id];
    require((summary.ops & ~(kPlainOps | control)) == 0, "an operation is not for this kind of routine");
    require((summary.needed & ~(always_set | readable)).none(), "a frame word is read before it is written");
    require((summary.written & ~(temporaries | writable)).none(), "a read-only frame word is written");
    return summary;
  }

  void check_declarations() const {
    check_name(program_.name);
    require(program_.vars.size() <= limits::kVars, "too many vars");
    require(program_.events.size() <= limits::kEvents, "too many events");
    require(program_.states.size() <= limits::kStates + 1, "too many states");
    for (size_t settings = 0, others = 0; const Var& var : program_.vars) {
      check_name(var.name);
      require(var.word == (var.is_setting ? settings++ : others++), "a var is out of place");
    }
    require(program_.needs.size() <= limits::kNeeds, "too many needs");
    for (const size_t settings = setting_count(program_); const device::NeedEntry& need : program_.needs) {
      require(need.amount < settings && need.size < settings && need.used < program_.vars.size() - settings,
              "a need has a var that is missing");
    }
    for (const Event& event : program_.events) {
      check_name(event.name);
      check_names(event.fields, limits::kFields);
    }
    require(!program_.states.empty() && program_.states.back().name == kFaulted &&
                program_.states.back().is_final && program_.states.back().args.empty(),
            "the last state is not 'faulted'");
  }

  void check_shape(const State& state) const {
    check_name(state.name);
    check_names(state.args, limits::kArgs);
    if (!state.effect.empty()) check_name(state.effect);
    if (!state.queue.empty()) check_name(state.queue);
    require(state.copies_max <= (state.effect.empty() ? 0 : limits::kCopies), "too many copies");
    require(!state.is_final || (state.effect.empty() && !state.has_timeout), "a final state waits");
    require(!state.times_delivery || (state.has_timeout && !state.effect.empty() && state.queue.empty()),
            "a timeout from delivery has no call for the owner, or no length");
    require(state.on.size() == bytecode::kBuiltinEvents + program_.events.size(),
            "a state does not have one entry for each event");
  }

  void check_enter_and_stay(const State& state) {
    const uint64_t moves = state.is_final ? 0 : bit(Op::kCountMove) | bit(Op::kGoto);
    const Words results = words(bytecode::kFirstArg, state.args.size()) |
                          words(bytecode::kTimeoutMs, state.has_timeout ? 1 : 0);
    const Summary& enter = use(state.enter, moves | bit(Op::kRest), {}, results | words(bytecode::kPending));
    const Words report = words(bytecode::kFirstArg, state.has_report() ? state.args.size() : 0);
    const Summary& stay = use(state.stay, moves | bit(Op::kRemain), {}, report);
    require((results & ~enter.at_rest).none(), "an arg or the timeout is not written");
    require((report & ~stay.at_rest).none(), "a report is not written");
    require(std::min<int64_t>(enter.pending_max, limits::kCopies) <= state.copies_max,
            "a call may have more copies than its state has room for");
    require(!enter.acts_without_counting && !stay.acts_without_counting, "an automatic move is not counted");
  }

  void check_on(const State& state) {
    for (size_t event = 0; event < state.on.size(); ++event) {
      if (state.on[event] == kNoRules) continue;
      require(!state.is_final, "a final state has rules");
      const size_t fields = event < bytecode::kBuiltinEvents
                                ? 0
                                : program_.events[event - bytecode::kBuiltinEvents].fields.size();
      use(state.on[event], bit(Op::kGoto) | bit(Op::kStay) | bit(Op::kNoMatch),
          words(bytecode::kFirstField, fields), {});
    }
  }

  const Program& program_;
  std::vector<Summary> summaries_;
};

}  // namespace

void verify(const Program& program) { Verifier(program).verify(); }

}  // namespace agentgpu::program

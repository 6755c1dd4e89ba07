#include "tests/emulator/machine/decoder.hpp"

#include <algorithm>
#include <optional>
#include <span>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/machine/address.hpp"
#include "tests/emulator/machine/arithmetic.hpp"

namespace agentgpu::emulator {
namespace {

template <typename T>
using Names = std::map<std::string_view, T>;

// Instructions that have one spelling.
struct Form {
  Op op;
  uint32_t inputs = 0;
  bool has_output = false;
};
const Names<Form> kForms{{"shfl.sync.up.b32", {Op::kShuffleUp, 4, true}},
                         {"shfl.sync.down.b32", {Op::kShuffleDown, 4, true}},
                         {"shfl.sync.bfly.b32", {Op::kShuffleButterfly, 4, true}},
                         {"shfl.sync.idx.b32", {Op::kShuffleIndex, 4, true}},
                         {"match.any.sync.b32", {Op::kMatch, 2, true}},
                         {"bar.warp.sync", {Op::kWarpBarrier, 1}},
                         {"bar.sync", {Op::kBarrier, 1}},
                         {"barrier.sync", {Op::kUnalignedBarrier, 1}},
                         {"bar.red.popc.u32", {Op::kCountingBarrier, 2, true}},
                         {"activemask.b32", {Op::kActiveMask, 0, true}},
                         {"prefetch.L2", {Op::kPrefetch, 1}},
                         {"pmevent", {Op::kEvent, 1}},
                         {"trap", {Op::kTrap}},
                         {"ret", {Op::kExit}},
                         {"exit", {Op::kExit}}};

const Names<Op> kMemoryOps{
    {"ld", Op::kLoad}, {"st", Op::kStore}, {"atom", Op::kAtomic}, {"fence", Op::kFence}};
const Names<Space> kSpaces{
    {"global", Space::kGlobal}, {"shared", Space::kShared}, {"param", Space::kParameter}};
const Names<Scope> kScopes{{"cta", Scope::kBlock}, {"gpu", Scope::kDevice}, {"sys", Scope::kSystem}};
const Names<Order> kOrders{{"weak", Order::kWeak},       {"nc", Order::kWeak},
                           {"relaxed", Order::kRelaxed}, {"volatile", Order::kRelaxed},
                           {"acquire", Order::kAcquire}, {"acq_rel", Order::kAcquireRelease},
                           {"release", Order::kRelease}, {"sc", Order::kSequential}};
const Names<uint8_t> kVectors{{"v2", 2}, {"v4", 4}};
const Names<uint8_t> kTypeBytes{{"b8", 1},  {"u8", 1},  {"s8", 1},  {"b16", 2}, {"u16", 2}, {"s16", 2},
                                {"b32", 4}, {"u32", 4}, {"s32", 4}, {"b64", 8}, {"u64", 8}, {"s64", 8}};

const Names<Special> kSpecials{{"%tid.x", Special::kThread},        {"%laneid", Special::kLane},
                               {"%ntid.x", Special::kThreads},      {"%ctaid.x", Special::kBlock},
                               {"%nctaid.x", Special::kBlocks},     {"%envreg1", Special::kWorkspaceHigh},
                               {"%envreg2", Special::kWorkspaceLow}};
const Names<uint64_t> kOtherDimensions{{"%tid.y", 0},  {"%tid.z", 0},  {"%ctaid.y", 0},  {"%ctaid.z", 0},
                                       {"%ntid.y", 1}, {"%ntid.z", 1}, {"%nctaid.y", 1}, {"%nctaid.z", 1}};

template <typename T>
bool look_up(const Names<T>& names, std::string_view name, T& value) {
  const auto found = names.find(name);
  if (found != names.end()) value = found->second;
  return found != names.end();
}

// Takes the text up to the next dot.
std::string_view take_part(std::string_view& opcode) {
  const std::string_view part = opcode.substr(0, opcode.find('.'));
  opcode.remove_prefix(std::min(part.size() + 1, opcode.size()));
  return part;
}

class Decoder {
 public:
  Decoder(Program& program, const Statement& statement, Register carry)
      : program_(program), statement_(statement), operands_(statement.operands), carry_(carry) {}

  Instruction decode() {
    if (statement_.guard) instruction_.guard = input(*statement_.guard);
    instruction_.is_guard_negated = statement_.is_guard_negated;

    const std::string_view opcode = statement_.opcode;
    std::string_view qualifiers = opcode;
    if (Form form{}; look_up(kForms, opcode, form)) {
      decode_form(form);
    } else if (look_up(kMemoryOps, take_part(qualifiers), instruction_.op)) {
      decode_memory(qualifiers);
    } else if (opcode == "bra" || opcode == "bra.uni") {
      decode_branch();
    } else if (opcode == "call" || opcode == "call.uni") {
      decode_call();
    } else {
      decode_arithmetic();
    }
    return instruction_;
  }

 private:
  void decode_form(Form form) {
    instruction_.op = form.op;
    bind(form.has_output, form.inputs);
    const bool is_barrier = form.op >= Op::kBarrier && form.op <= Op::kCountingBarrier;
    if (is_barrier && instruction_.inputs[0] != constant(0)) throw Fault("only barrier 0 is emulated");
  }

  void decode_arithmetic() {
    std::string opcode(statement_.opcode);
    if (opcode.starts_with("mov.") && operands_.size() == 2) {
      if (operands_[0].terms.size() > 1) opcode.replace(0, 3, "unpack");
      if (operands_[1].terms.size() > 1) opcode.replace(0, 3, "pack");
      if (opcode == "mov.u64" && operands_[1].terms[0].symbol == "%globaltimer") {
        instruction_.op = Op::kReadTimer;
        return bind_outputs(operands_[0]);
      }
    }
    const Arithmetic* const arithmetic = find_arithmetic(opcode);
    if (arithmetic == nullptr) refuse_opcode();
    instruction_.op = Op::kCompute;
    instruction_.compute = arithmetic->compute;
    bind(true, arithmetic->inputs);
    if (operands_[0].terms.size() != arithmetic->outputs) refuse_operands();
    if (arithmetic->reads_carry) instruction_.inputs.at(arithmetic->inputs) = carry_;
    if (arithmetic->writes_carry) instruction_.outputs.at(arithmetic->outputs) = carry_;
  }

  void decode_memory(std::string_view qualifiers) {
    Instruction& i = instruction_;
    if (i.op == Op::kAtomic || i.op == Op::kFence) {
      i.order = i.op == Op::kAtomic ? Order::kRelaxed : Order::kAcquireRelease;
      i.scope = Scope::kDevice;
    }
    std::string operation;
    while (!qualifiers.empty()) {
      const std::string_view part = take_part(qualifiers);
      if (part == "volatile") i.scope = Scope::kSystem;
      if (look_up(kTypeBytes, part, i.element_bytes)) {
        i.is_signed = part.starts_with('s');
        if (i.op == Op::kAtomic) i.combine = find_combine(fmt::format("{}.{}", operation, part));
      } else if (!look_up(kSpaces, part, i.space) && !look_up(kOrders, part, i.order) &&
                 !look_up(kScopes, part, i.scope) && !look_up(kVectors, part, i.elements)) {
        if (i.op != Op::kAtomic || !operation.empty()) refuse_opcode();
        operation = part;
      }
    }
    if (i.op == Op::kFence) {
      if (i.element_bytes != 0 || i.elements != 1 || i.space != Space::kGeneric) refuse_opcode();
      return bind(false, 0);
    }
    if (i.bytes() == 0 || i.bytes() > 16 || (i.op == Op::kAtomic && i.combine == nullptr)) refuse_opcode();
    bind(i.op != Op::kStore, i.op == Op::kLoad    ? 1
                             : i.op == Op::kStore ? 1 + i.elements
                             : operation == "cas" ? 3
                                                  : 2);
    const Operand& address = operands_[i.op == Op::kStore ? 0 : 1];
    if (!address.is_address || (i.op == Op::kLoad && operands_[0].terms.size() != i.elements))
      refuse_operands();
    i.offset = address.offset;
    i.used_bytes = static_cast<uint16_t>(statement_.used_bytes & ((1U << i.bytes()) - 1));
    if (address.terms[0].kind == Term::Kind::kCallParameter) make_move();
  }

  // A call's parameters and result are registers here.
  void make_move() {
    Instruction& i = instruction_;
    if (i.offset != 0 || i.elements != 1) refuse_operands();
    if (i.op == Op::kStore) {
      i.outputs[0] = i.inputs[0];
      i.inputs[0] = i.inputs[1];
    }
    i.op = Op::kCompute;
    i.compute = find_arithmetic("mov.b64")->compute;
  }

  void decode_branch() {
    instruction_.op = statement_.opcode == "bra" ? Op::kBranch : Op::kUniformBranch;
    if (operands_.size() != 1 ||
        !look_up(program_.entry.labels, operands_[0].terms[0].symbol, instruction_.target))
      refuse_operands();
  }

  // `call (result), name, (parameters)`, perhaps without the first.
  void decode_call() {
    instruction_.op = Op::kCall;
    if (operands_.size() != 2 && operands_.size() != 3) refuse_operands();
    if (operands_.size() == 3) bind_outputs(operands_.front());
    bind_inputs(operands_.last(1));
  }

  void bind(bool has_output, uint32_t inputs) {
    if (has_output && operands_.empty()) refuse_operands();
    if (has_output) bind_outputs(operands_.front());
    if (bind_inputs(operands_.subspan(has_output ? 1 : 0)) != inputs) refuse_operands();
  }

  void bind_outputs(const Operand& operand) {
    if (operand.terms.size() > instruction_.outputs.size()) refuse_operands();
    std::ranges::transform(operand.terms, instruction_.outputs.begin(), [&](const Term& term) {
      if (term.kind == Term::Kind::kNumber || term.kind == Term::Kind::kSymbol) refuse_operands();
      return static_cast<Register>(term.number);
    });
  }

  // Returns how many there are.
  uint32_t bind_inputs(std::span<const Operand> operands) {
    uint32_t count = 0;
    for (const Operand& operand : operands) {
      if (count + operand.terms.size() > instruction_.inputs.size()) refuse_operands();
      for (const Term& term : operand.terms) instruction_.inputs[count++] = input(term);
    }
    return count;
  }

  Register input(const Term& term) {
    if (term.kind == Term::Kind::kNumber) return constant(term.number);
    if (term.kind != Term::Kind::kSymbol) return static_cast<Register>(term.number);
    if (Special special{}; look_up(kSpecials, term.symbol, special))
      return register_of(program_.specials, special);
    if (uint64_t value = 0; look_up(kOtherDimensions, term.symbol, value)) return constant(value);
    for (const auto* variables : {&program_.entry.shared, &program_.entry.parameters}) {
      const auto found = std::ranges::find(*variables, term.symbol, &Variable::name);
      if (found != variables->end())
        return constant(
            variable_address(static_cast<uint32_t>(found - variables->begin()), found->alignment));
    }
    throw Fault("unknown operand `{}`", term.symbol);
  }

  Register constant(uint64_t value) { return register_of(program_.constants, value); }

  template <typename Key>
  Register register_of(std::map<Key, Register>& registers, Key key) {
    const auto [place, is_new] = registers.try_emplace(key, program_.registers);
    if (is_new) ++program_.registers;
    return place->second;
  }

  [[noreturn]] void refuse_opcode() const { throw Fault("unknown instruction `{}`", statement_.opcode); }
  [[noreturn]] void refuse_operands() const { throw Fault("unknown operands for `{}`", statement_.opcode); }

  Program& program_;
  const Statement& statement_;
  std::span<const Operand> operands_;
  Register carry_;  // Holds the flag of `add.cc` and the like.
  Instruction instruction_;
};

}  // namespace

void decode(Program& program) {
  const Register carry = program.registers++;
  for (const Statement& statement : program.entry.statements) {
    try {
      Instruction instruction = Decoder(program, statement, carry).decode();
      instruction.statement = static_cast<uint32_t>(program.code.size());
      program.code.push_back(instruction);
    } catch (const Fault& fault) {
      throw Fault("{}\n{}", fault.what(), program.module.describe(statement));
    }
  }
}

}  // namespace agentgpu::emulator

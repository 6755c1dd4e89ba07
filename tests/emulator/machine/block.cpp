#include "tests/emulator/machine/block.hpp"

#include <algorithm>
#include <chrono>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/machine/collectives.hpp"

namespace agentgpu::emulator {
namespace {

// Like a GPU's, it has an origin of its own, runs 100 ppm off the host's clock, and ticks coarsely.
uint64_t read_timer() {
  const uint64_t ns = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  return (ns + ns / 10'000 + (uint64_t{1} << 60)) / 32 * 32;
}

}  // namespace

Block::Block(Machine& machine, Program& program, uint32_t threads)
    : machine_(machine), program_(program), memory_(machine, program) {
  for (uint32_t first = 0; first < threads; first += kWarpLanes) {
    const uint32_t count = std::min(kWarpLanes, threads - first);
    Warp& warp = warps_.emplace_back(program.registers, kAllLanes >> (kWarpLanes - count));
    warp.self.block = machine.blocks_made;
    warp.self.warp = static_cast<uint8_t>(first / kWarpLanes);
    for (const auto& [value, r] : program.constants) warp.registers.set_common(r, kAllLanes, value);
    set_special(warp, Special::kThread, first, 1);
    set_special(warp, Special::kLane, 0, 1);
    set_special(warp, Special::kThreads, threads);
  }
  ++machine.blocks_made;
}

void Block::start(const Launch& launch, uint32_t number, Schedule schedule) {
  number_ = number;
  schedule_ = schedule;
  memory_.start(launch.arguments, launch.shared_bytes, schedule);
  runnable_.clear();
  for (Warp& warp : warps_) {
    set_special(warp, Special::kBlock, number);
    set_special(warp, Special::kBlocks, launch.blocks);
    set_special(warp, Special::kWorkspaceHigh, launch.workspace >> 32);
    set_special(warp, Special::kWorkspaceLow, launch.workspace);
    warp.self.since = warp.self.block_since = warp.self.launched = machine_.time;
    warp.ready = {{warp.lanes, 0}};
    warp.waiting.clear();
    runnable_.push_back(&warp);
  }
}

void Block::set_special(Warp& warp, Special special, uint64_t value, uint64_t per_lane) {
  const auto found = program_.specials.find(special);
  if (found == program_.specials.end()) return;
  Values& values = warp.registers.write(found->second, kAllLanes);
  each_lane(kAllLanes, [&](uint32_t lane) { values[lane] = value + lane * per_lane; });
  warp.registers.find_common(found->second, kAllLanes);
}

bool Block::run_turn() {
  if (runnable_.empty()) {
    if (!pass_barrier(machine_, program_, warps_)) return false;
    for (Warp& warp : warps_) runnable_.push_back(&warp);
  }
  if (schedule_ == Schedule::kInStep) {
    std::rotate(runnable_.begin(), runnable_.begin() + 1, runnable_.end());
  } else {
    std::swap(runnable_[machine_.random_below(runnable_.size())], runnable_.back());
  }
  Warp& warp = *runnable_.back();
  run(warp, warp.next_turn(schedule_, machine_));
  if (warp.ready.empty()) runnable_.pop_back();
  return true;
}

void Block::run(Warp& warp, Turn turn) {
  Group group = turn.group;
  try {
    for (; turn.instructions > 0 && group.pc < turn.end_pc; --turn.instructions) {
      if (!execute(warp, group)) return;
    }
  } catch (const Fault& fault) {
    throw Fault("{}\nin block {}, warp {}:\n{}", fault.what(), number_, warp.self.warp,
                program_.describe(group.pc));
  }
  warp.ready.push_back(group);
}

inline bool Block::execute(Warp& warp, Group& group) {
  const uint32_t pc = group.pc;
  const Instruction& instruction = program_.code[pc];
  if (instruction.op == Op::kJump) {
    group.pc = instruction.target;
    return true;
  }
  Lanes lanes = group.lanes;
  if (instruction.guard != kNoRegister) {
    const Lanes holds = warp.registers.where(instruction.guard, lanes);
    lanes = instruction.is_guard_negated ? lanes & ~holds : holds;
  }
  ++machine_.instructions;
  if (machine_.tracer != nullptr) machine_.tracer->on_instruction(program_, pc, warp.self.warp, lanes);
  if (lanes != 0 || instruction.is_branch()) program_.has_run[instruction.statement] = 1;
  if (lanes == 0) {
    ++group.pc;
    return true;
  }

  const auto leave_the_rest = [&] {
    if (lanes != group.lanes) warp.ready.push_back({group.lanes & ~lanes, pc + 1});
    return false;
  };
  switch (instruction.op) {
    case Op::kCompute: instruction.compute(warp.registers, instruction, lanes); break;
    case Op::kLoad: memory_.load(warp, pc, lanes); break;
    case Op::kStore: memory_.store(warp, pc, lanes); break;
    case Op::kAtomic: memory_.atomic(warp, pc, lanes); break;
    case Op::kPrefetch: memory_.prefetch(warp, pc, lanes); break;
    case Op::kFence: memory_.fence(warp, pc, lanes); break;
    case Op::kActiveMask: warp.registers.set_common(instruction.outputs[0], lanes, lanes); break;
    case Op::kReadTimer: warp.registers.set_common(instruction.outputs[0], lanes, read_timer()); break;
    case Op::kEvent: ++machine_.events.at(warp.registers.common(instruction.inputs[0])); break;
    case Op::kCall: call(warp, pc, lanes); break;
    case Op::kTrap: throw Fault("an assertion failed, or the kernel trapped");
    case Op::kJump:
    case Op::kBranch:
    case Op::kUniformBranch: return branch(warp, group, instruction, lanes);
    case Op::kShuffleUp:
    case Op::kShuffleDown:
    case Op::kShuffleButterfly:
    case Op::kShuffleIndex:
    case Op::kMatch:
    case Op::kWarpBarrier: arrive_in_warp(machine_, program_, warp, {lanes, pc}); return leave_the_rest();
    case Op::kBarrier:
    case Op::kUnalignedBarrier:
    case Op::kCountingBarrier: warp.waiting.push_back({lanes, pc}); return leave_the_rest();
    case Op::kExit: return leave_the_rest();
  }
  ++group.pc;
  return true;
}

inline bool Block::branch(Warp& warp, Group& group, const Instruction& instruction, Lanes taken) {
  if (taken == group.lanes) {
    group.pc = instruction.target;
    return true;
  }
  if (instruction.op == Op::kUniformBranch) throw Fault("the lanes part at a uniform branch");
  warp.ready.push_back({taken, instruction.target});
  warp.ready.push_back({group.lanes & ~taken, group.pc + 1});
  return false;
}

void Block::call(Warp& warp, uint32_t pc, Lanes lanes) {
  const Instruction& instruction = program_.code[pc];
  const std::vector<Operand>& operands = program_.statement_at(pc).operands;
  const std::string_view name = operands[operands.size() - 2].terms[0].symbol;
  if (!machine_.call) throw Fault("unknown function `{}`", name);
  each_lane(lanes, [&](uint32_t lane) {
    std::vector<uint64_t> arguments(operands.back().terms.size());
    for (size_t i = 0; i < arguments.size(); ++i)
      arguments[i] = warp.registers.at(instruction.inputs[i], lane);
    const uint64_t result = machine_.call(name, arguments);
    if (instruction.outputs[0] != kNoRegister)
      warp.registers.set_common(instruction.outputs[0], only(lane), result);
  });
}

}  // namespace agentgpu::emulator

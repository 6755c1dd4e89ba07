#include "tests/emulator/machine/collectives.hpp"

#include <algorithm>
#include <optional>

#include "tests/emulator/fault.hpp"

namespace agentgpu::emulator {
namespace {

constexpr bool is_block_barrier(Op op) { return op >= Op::kBarrier && op <= Op::kCountingBarrier; }

Register mask_operand(const Instruction& instruction) {
  return instruction.inputs[instruction.op == Op::kWarpBarrier ? 0 : instruction.op == Op::kMatch ? 1 : 3];
}

Lanes members_named_by(const Warp& warp, const Instruction& instruction, uint32_t lane) {
  return static_cast<Lanes>(warp.registers.at(mask_operand(instruction), lane)) & warp.lanes;
}

Lanes lanes_that_name(Lanes members, const Warp& warp, const Instruction& instruction, Lanes lanes) {
  if (warp.registers.is_common(mask_operand(instruction), lanes))
    return members_named_by(warp, instruction, first_of(lanes)) == members ? lanes : 0;
  Lanes naming = 0;
  each_lane(lanes, [&](uint32_t lane) {
    if (members_named_by(warp, instruction, lane) == members) naming |= only(lane);
  });
  return naming;
}

// The lane that a shuffle reads, if that is in range. `control` has the segments' mask and the clamp.
std::optional<uint32_t> source_lane(Op op, uint32_t lane, uint64_t operand, uint64_t control) {
  const auto own = static_cast<int>(lane);
  const auto step = static_cast<int>(operand % kWarpLanes);
  const auto segment = static_cast<int>((control >> 8) % kWarpLanes);
  const int bound = (own & segment) | (static_cast<int>(control % kWarpLanes) & ~segment);
  if (op == Op::kShuffleUp) return own - step >= bound ? std::optional(own - step) : std::nullopt;
  const int source = op == Op::kShuffleDown        ? own + step
                     : op == Op::kShuffleButterfly ? own ^ step
                                                   : (own & segment) | (step & ~segment);
  return source <= bound ? std::optional(source) : std::nullopt;
}

// The members may be at different instructions of the same kind.
Values offers_of(const Program& program, Warp& warp, Lanes members) {
  Values offered{};
  for (const Group& group : warp.waiting) {
    if ((group.lanes & members) == 0) continue;
    const Values& own = warp.registers.read(program.code[group.pc].inputs[0]);
    each_lane(group.lanes & members, [&](uint32_t lane) { offered[lane] = own[lane]; });
  }
  return offered;
}

void match(const Program& program, Warp& warp, Lanes members) {
  const Values offered = offers_of(program, warp, members);
  for (const Group& group : warp.waiting) {
    const Lanes lanes = group.lanes & members;
    if (lanes == 0) continue;
    const Register output = program.code[group.pc].outputs[0];
    Values& results = warp.registers.write(output, lanes);
    each_lane(lanes, [&](uint32_t lane) {
      results[lane] = 0;
      each_lane(members, [&](uint32_t other) {
        if (static_cast<uint32_t>(offered[other] ^ offered[lane]) == 0) results[lane] |= only(other);
      });
    });
    warp.registers.find_common(output, lanes);
  }
}

void shuffle(const Program& program, Warp& warp, Lanes members) {
  Registers& registers = warp.registers;
  const Values offered = offers_of(program, warp, members);
  for (const Group& group : warp.waiting) {
    const Instruction& instruction = program.code[group.pc];
    const Lanes lanes = group.lanes & members;
    if (lanes == 0) continue;
    const Values& operands = registers.read(instruction.inputs[1]);
    const Values& controls = registers.read(instruction.inputs[2]);
    Values unused;
    Values& results = registers.write(instruction.outputs[0], lanes);
    Values& in_range =
        instruction.outputs[1] != kNoRegister ? registers.write(instruction.outputs[1], lanes) : unused;
    each_lane(lanes, [&](uint32_t lane) {
      const std::optional<uint32_t> source =
          source_lane(instruction.op, lane, operands[lane], controls[lane]);
      if (!has(members, source.value_or(lane)))
        throw Fault("a shuffle reads lane {}, which is not in its mask", *source);
      results[lane] = offered[source.value_or(lane)];
      in_range[lane] = source.has_value() ? 1 : 0;
    });
    registers.find_common(instruction.outputs[0], lanes);
  }
}

void let_go(Warp& warp, Lanes lanes) {
  for (Group& group : warp.waiting) {
    if ((group.lanes & lanes) != 0) warp.ready.push_back({group.lanes & lanes, group.pc + 1});
    group.lanes &= ~lanes;
  }
  std::erase_if(warp.waiting, [](const Group& group) { return group.lanes == 0; });
}

std::string describe(const Program& program, const Warp& warp, const Group& group) {
  return fmt::format("lanes {:#010x} of warp {} wait at\n{}", group.lanes, warp.self.warp,
                     program.describe(group.pc));
}

void require_no_warp_is_stuck(const Program& program, std::span<const Warp> warps) {
  const auto is_stuck = [&](const Group& group) { return !is_block_barrier(program.code[group.pc].op); };
  for (const Warp& warp : warps) {
    if (std::ranges::none_of(warp.waiting, is_stuck)) continue;
    std::string groups;
    for (const Group& group : warp.waiting) groups += fmt::format("\n{}", describe(program, warp, group));
    throw Fault("a lane misses a warp collective{}", groups);
  }
}

void require_all_at_barrier(const Program& program, std::span<const Warp> warps, const Warp& first_warp) {
  const Group& first = first_warp.waiting.front();
  const auto is_unaligned = [&](const Group& group) {
    return program.code[group.pc].op == Op::kUnalignedBarrier;
  };
  for (const Warp& warp : warps) {
    Lanes missing = warp.lanes;
    for (const Group& group : warp.waiting) {
      missing &= ~group.lanes;
      if (group.pc == first.pc || (is_unaligned(group) && is_unaligned(first))) continue;
      throw Fault("a lane misses a barrier, and is at another\n{}\n{}", describe(program, first_warp, first),
                  describe(program, warp, group));
    }
    if (missing == 0) continue;
    throw Fault("a lane misses a barrier: lanes {:#010x} of warp {} have left\n{}", missing, warp.self.warp,
                describe(program, first_warp, first));
  }
}

void count_votes(const Instruction& barrier, std::span<Warp> warps) {
  uint64_t votes = 0;
  for (Warp& warp : warps) votes += std::popcount(warp.registers.where(barrier.inputs[1], warp.lanes));
  for (Warp& warp : warps) warp.registers.set_common(barrier.outputs[0], warp.lanes, votes);
}

}  // namespace

void arrive_in_warp(Machine& machine, const Program& program, Warp& warp, Group group) {
  const Instruction& instruction = program.code[group.pc];
  warp.waiting.push_back(group);
  for (Lanes left = group.lanes; left != 0;) {
    const Lanes members = members_named_by(warp, instruction, first_of(left));
    Lanes arrived = 0;
    for (const Group& other : warp.waiting) {
      const Instruction& its = program.code[other.pc];
      if (its.op == instruction.op) arrived |= lanes_that_name(members, warp, its, other.lanes);
    }
    left &= ~arrived;
    if ((arrived & ~members) != 0)
      throw Fault("lane {} is not in its own mask", first_of(arrived & ~members));
    if (arrived != members) continue;
    if (instruction.op == Op::kWarpBarrier) {
      if (members != warp.lanes) throw Fault("only a barrier of the whole warp is emulated");
      warp.self.since = ++machine.time;
    } else {
      (instruction.op == Op::kMatch ? match : shuffle)(program, warp, members);  // Neither orders memory.
    }
    let_go(warp, members);
  }
}

bool pass_barrier(Machine& machine, const Program& program, std::span<Warp> warps) {
  const auto first = std::ranges::find_if(warps, [](const Warp& warp) { return !warp.waiting.empty(); });
  if (first == warps.end()) return false;
  require_no_warp_is_stuck(program, warps);
  require_all_at_barrier(program, warps, *first);
  const Instruction& barrier = program.code[first->waiting.front().pc];
  if (barrier.op == Op::kCountingBarrier) count_votes(barrier, warps);
  ++machine.time;
  for (Warp& warp : warps) {
    warp.self.since = warp.self.block_since = machine.time;
    let_go(warp, warp.lanes);
  }
  if (machine.tracer != nullptr) machine.tracer->on_barrier();
  return true;
}

}  // namespace agentgpu::emulator

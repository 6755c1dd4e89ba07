#include "tests/emulator/machine/memory_unit.hpp"

#include <algorithm>
#include <atomic>

#include "tests/emulator/checks/accesses.hpp"
#include "tests/emulator/fault.hpp"

namespace agentgpu::emulator {
namespace {

// An atomic store takes up to 2 to this power of instructions to reach the host, or several empty rounds.
constexpr uint32_t kDelayBitsMax = 15;

[[noreturn]] void refuse_address(Space space, uint64_t address) {
  if (space == Space::kShared || space == Space::kParameter || region_of(address) == 0)
    throw Fault("an access out of bounds: {:#x} is in no variable that this instruction can reach", address);
  if (address < 4096) throw Fault("a null pointer");
  if (region_of(address) >= kRegionsMax)
    throw Fault("a host pointer on the device, or a wild one: {:#x}", address);
  throw Fault("an access to memory that was freed or unregistered: {:#x}", address);
}

}  // namespace

MemoryUnit::MemoryUnit(Machine& machine, const Program& program) : machine_(machine), program_(program) {
  for (const auto& [name, bytes, alignment] : program.entry.shared)
    shared_.emplace_back(Region::Kind::kShared, bytes, alignment, name);
  for (const auto& [name, bytes, alignment] : program.entry.parameters)
    parameters_.emplace_back(Region::Kind::kParameter, bytes, alignment, name);
}

void MemoryUnit::start(const Arguments& arguments, uint32_t shared_bytes, Schedule schedule) {
  schedule_ = schedule;
  for (size_t i = 0; i < shared_.size(); ++i) {
    const auto& [name, bytes, alignment] = program_.entry.shared[i];
    if (bytes == Variable::kDynamic && shared_[i].end - shared_[i].begin != shared_bytes)
      shared_[i] = Region(Region::Kind::kShared, shared_bytes, alignment, name);
  }
  for (Region& variable : shared_) variable.written.clear();
  for (size_t i = 0; i < parameters_.size(); ++i) std::ranges::copy(arguments.at(i), parameters_[i].data);
}

void MemoryUnit::load(Warp& warp, uint32_t pc, Lanes lanes) {
  const Instruction& instruction = program_.code[pc];
  Registers& registers = warp.registers;
  if (registers.is_common(instruction.inputs[0], lanes)) {
    const Target target = reach(warp, pc, lanes, registers.common(instruction.inputs[0]));
    for (uint32_t i = 0; i < instruction.elements; ++i)
      registers.set_common(instruction.outputs[i], lanes, load_element(instruction, target, i));
  } else {
    const Values& addresses = registers.read(instruction.inputs[0]);
    each_lane(lanes, [&](uint32_t lane) {
      const Target target = reach(warp, pc, only(lane), addresses[lane]);
      for (uint32_t i = 0; i < instruction.elements; ++i)
        registers.write(instruction.outputs[i], only(lane))[lane] = load_element(instruction, target, i);
    });
    for (uint32_t i = 0; i < instruction.elements; ++i) registers.find_common(instruction.outputs[i], lanes);
  }
}

void MemoryUnit::store(Warp& warp, uint32_t pc, Lanes lanes) {
  const Instruction& instruction = program_.code[pc];
  release(warp, instruction, lanes);
  each_lane_in_any_order(lanes, [&](uint32_t lane) {
    const Target target = reach(warp, pc, only(lane), warp.registers.at(instruction.inputs[0], lane));
    for (uint32_t i = 0; i < instruction.elements; ++i) {
      std::byte* const word = target.data + size_t{i} * instruction.element_bytes;
      const uint64_t value = warp.registers.at(instruction.inputs[1 + i], lane);
      if (target.is_host) {
        store_to_host(instruction, word, value, warp.as(only(lane)));
      } else {
        store_word(word, instruction.element_bytes, value);
      }
    }
  });
}

void MemoryUnit::atomic(Warp& warp, uint32_t pc, Lanes lanes) {
  const Instruction& instruction = program_.code[pc];
  release(warp, instruction, lanes);
  each_lane_in_any_order(lanes, [&](uint32_t lane) {
    const auto input = [&](size_t i) {
      return instruction.inputs[i] != kNoRegister ? warp.registers.at(instruction.inputs[i], lane) : 0;
    };
    const Target target = reach(warp, pc, only(lane), input(0));
    const uint64_t old = load_element(instruction, target, 0);
    store_word(target.data, instruction.element_bytes, instruction.combine(old, input(1), input(2)));
    warp.registers.write(instruction.outputs[0], only(lane))[lane] = old;
  });
}

// Any address will do.
void MemoryUnit::prefetch(Warp& warp, uint32_t pc, Lanes lanes) {
  if (machine_.tracer == nullptr) return;
  const Instruction& instruction = program_.code[pc];
  each_lane(lanes, [&](uint32_t lane) {
    const uint64_t address = warp.registers.at(instruction.inputs[0], lane) + instruction.offset;
    if (const Region* const region = machine_.memory.find(address))
      machine_.tracer->on_access(region->kind, address);
  });
}

void MemoryUnit::fence(Warp& warp, uint32_t pc, Lanes lanes) {
  const Instruction& instruction = program_.code[pc];
  release(warp, instruction, lanes);
  if (instruction.scope == Scope::kSystem) std::atomic_thread_fence(std::memory_order_seq_cst);
}

inline MemoryUnit::Place MemoryUnit::locate(Space space, uint64_t address) {
  const bool is_in_window = space == Space::kGeneric && region_of(address) == 0;
  if (!is_in_window && (space == Space::kGeneric || space == Space::kGlobal))
    return {machine_.memory.find(address), position_of(address)};
  std::vector<Region>& variables = space == Space::kParameter ? parameters_ : shared_;
  const auto narrow = static_cast<uint32_t>(address);
  return {variable_of(narrow) < variables.size() ? &variables[variable_of(narrow)] : nullptr,
          variable_position_of(narrow)};
}

inline MemoryUnit::Target MemoryUnit::reach(const Warp& warp, uint32_t pc, Lanes lanes, uint64_t base) {
  const Instruction& instruction = program_.code[pc];
  const uint64_t address = base + instruction.offset;
  const auto [region, position] = locate(instruction.space, address);
  if (region == nullptr) refuse_address(instruction.space, address);
  check_access(program_, pc, warp.as(lanes), *region, position);
  if (machine_.tracer != nullptr) machine_.tracer->on_access(region->kind, address);
  return {region->at(position), region->kind == Region::Kind::kHost};
}

inline uint64_t MemoryUnit::load_element(const Instruction& instruction, Target target, uint32_t element) {
  std::byte* const word = target.data + size_t{element} * instruction.element_bytes;
  if (target.is_host) machine_.host_stores.before_load(word);
  const uint64_t value = target.is_host && instruction.order != Order::kWeak
                             ? acquire_word(word, instruction.element_bytes)
                             : load_word(word, instruction.element_bytes);
  const uint32_t spare_bits = 64 - 8 * instruction.element_bytes;
  return instruction.is_signed ? static_cast<int64_t>(value << spare_bits) >> spare_bits : value;
}

void MemoryUnit::store_to_host(const Instruction& instruction, std::byte* word, uint64_t value,
                               const Actor& by) {
  std::optional<uint64_t> due;
  if (instruction.order != Order::kWeak)
    due = machine_.instructions + machine_.random_below(1U << machine_.random_below(kDelayBitsMax + 1));
  machine_.host_stores.add(word, instruction.element_bytes, value, by, due);
}

inline void MemoryUnit::release(const Warp& warp, const Instruction& instruction, Lanes lanes) {
  if (releases(instruction.order) && instruction.scope == Scope::kSystem)
    machine_.host_stores.release(warp.as(lanes));
}

template <typename Action>
void MemoryUnit::each_lane_in_any_order(Lanes lanes, Action action) {
  if (is_one(lanes) || schedule_ == Schedule::kInStep) return each_lane(lanes, action);
  // An odd stride visits every lane.
  const uint32_t first = machine_.random_below(kWarpLanes);
  const uint32_t stride = machine_.random_below(kWarpLanes) | 1;
  for (uint32_t i = 0; i < kWarpLanes; ++i) {
    if (const uint32_t lane = (first + i * stride) % kWarpLanes; has(lanes, lane)) action(lane);
  }
}

}  // namespace agentgpu::emulator

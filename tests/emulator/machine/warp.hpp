// A warp's lanes, in groups that are each at one instruction.
#pragma once

#include <cstdint>
#include <vector>

#include "tests/emulator/machine/machine.hpp"

namespace agentgpu::emulator {

struct Group {
  Lanes lanes;
  uint32_t pc;
};

// A group runs for so many instructions, or until it reaches `end_pc`, where another is to join or overtake
// it.
struct Turn {
  Group group;
  uint32_t end_pc;
  uint32_t instructions;
};

struct Warp {
  Warp(uint32_t register_count, Lanes all) : registers(register_count), lanes(all) {}

  // Takes a group out of `ready`.
  Turn next_turn(Schedule schedule, Machine& machine);

  [[nodiscard]] Observer as(Lanes some) const {
    Observer observer = self;
    observer.lanes = some;
    return observer;
  }

  Registers registers;
  Lanes lanes;  // The last warp of a block may have fewer than 32.
  Observer self;
  std::vector<Group> ready;
  std::vector<Group> waiting;  // At a barrier or a shuffle. Lanes that are in neither list have left.
};

}  // namespace agentgpu::emulator

// Rearranges decoded code for the machine. Neither function changes what any one thread computes.
#pragma once

#include <span>
#include <vector>

#include "tests/emulator/machine/program.hpp"

namespace agentgpu::emulator {

// Orders the basic blocks so that the lanes of a warp come together again if those with the lowest address go
// first: a block follows all that lead to it, a loop is in one piece, and the only way back is a kJump at its
// end.
std::vector<Instruction> lay_out(std::span<const Instruction> code);

// PTX has a new register for nearly every value. This lets those that live within one basic block share a
// few, so that a block's registers fit the processor's caches.
void share_registers(Program& program);

}  // namespace agentgpu::emulator

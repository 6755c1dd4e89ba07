#pragma once

#include "tests/emulator/machine/program.hpp"

namespace agentgpu::emulator {

// Makes an instruction of each statement, and gives the constants and special registers theirs. An opcode,
// qualifier or operand that it does not know is refused, never ignored.
void decode(Program& program);

}  // namespace agentgpu::emulator

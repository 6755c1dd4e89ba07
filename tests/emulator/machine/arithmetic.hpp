// The instructions that only compute, as the PTX ISA defines them.
#pragma once

#include <string_view>

#include "tests/emulator/machine/instruction.hpp"

namespace agentgpu::emulator {

struct Arithmetic {
  Compute compute;
  uint32_t inputs;
  uint32_t outputs = 1;
  // The thread's carry flag is then the next input, or the next output.
  bool reads_carry = false;
  bool writes_carry = false;
};

// By opcode, such as "mul.wide.u32". The forms of `mov` with a list are "pack.b64" and "unpack.b64". Null if
// there is none.
const Arithmetic* find_arithmetic(std::string_view opcode);

// By an atomic's operation and type, such as "max.u64". Null if there is none.
Combine find_combine(std::string_view name);

}  // namespace agentgpu::emulator

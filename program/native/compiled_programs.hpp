// The programs whose routes this build has compiled to machine code.
#pragma once

#include <cstdint>
#include <span>

#include "program/program.hpp"

namespace agentgpu::program {

struct CompiledProgram {
  uint8_t number;  // From 1; see `StateEntry::compiled_program`.
  std::span<const int64_t> signature;
  std::span<const uint16_t> routes;  // By routine. Equal routines have one number in all programs.
};

// The one with the same signature, or null.
const CompiledProgram* find_compiled(const Program& program);

}  // namespace agentgpu::program

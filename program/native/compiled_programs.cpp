#include "program/native/compiled_programs.hpp"

#include <algorithm>
#include <array>

#include "program/native/signature.hpp"

namespace agentgpu::program {
namespace {

#include "generated/compiled_programs.inc"

}  // namespace

// Word for word, since with a hash a collision would run code on a record that it does not fit.
const CompiledProgram* find_compiled(const Program& program) {
  const std::vector<int64_t> signature = signature_of(program);
  for (const CompiledProgram& compiled : kCompiledPrograms) {
    if (std::ranges::equal(compiled.signature, signature)) return &compiled;
  }
  return nullptr;
}

}  // namespace agentgpu::program

#include "tests/emulator/machine/program.hpp"

#include "tests/emulator/machine/decoder.hpp"
#include "tests/emulator/machine/layout.hpp"

namespace agentgpu::emulator {

Program::Program(const Module& source, const Entry& kernel)
    : module(source), entry(kernel), registers(kernel.registers), has_run(kernel.statements.size()) {
  decode(*this);
  share_registers(*this);
  code = lay_out(code);
}

}  // namespace agentgpu::emulator

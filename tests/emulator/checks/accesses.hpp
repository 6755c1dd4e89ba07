// What every load, store and atomic must keep to.
#pragma once

#include "tests/emulator/machine/memory.hpp"
#include "tests/emulator/machine/program.hpp"

namespace agentgpu::emulator {

// For the instruction at `pc`, and lanes that all have this address. Throws Fault if the access
// - is outside its region, or misaligned;
// - reads bytes that nothing has written;
// - is to host memory, and is an atomic, a read that a cache may answer, or of a scope without the host;
// - races with an earlier one, or among these lanes.
void check_access(const Program& program, uint32_t pc, const Observer& by, Region& region, uint64_t position);

}  // namespace agentgpu::emulator

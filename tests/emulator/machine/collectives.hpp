// The instructions at which lanes wait for each other.
#pragma once

#include <span>

#include "tests/emulator/machine/warp.hpp"

namespace agentgpu::emulator {

// For a group at a shuffle or a warp barrier. It waits until all the lanes that it names have come.
void arrive_in_warp(Machine& machine, const Program& program, Warp& warp, Group group);

// For a block in which no lane can run. Lets all go on from their barrier, or returns false if all have left.
// Throws Fault, with the place, if some wait for a lane that will not come.
bool pass_barrier(Machine& machine, const Program& program, std::span<Warp> warps);

}  // namespace agentgpu::emulator

// Hostile clients, which write what a script says into their rings, beside an honest one in another
// namespace.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shm/policy.hpp"
#include "tests/journal/simulated_disk.hpp"

namespace agentgpu::fuzz {

// Without a disk it is in memory.
void run_hostile_clients(std::string_view script, test::SimulatedDisk* disk, shm::Policy::Kind policy);

std::vector<std::string> hostile_scripts();

}  // namespace agentgpu::fuzz

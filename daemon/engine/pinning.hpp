// Keeps the engine's threads on the CPUs that `--engine-cpu` names.
#pragma once

#include <cstdint>
#include <span>
#include <thread>

namespace agentgpu::daemon {

// Throws, with the cause, unless each shard could have its CPU.
void check_cpus(int first_cpu, uint32_t shards);

void pin(std::span<std::thread> threads, int first_cpu);

}  // namespace agentgpu::daemon

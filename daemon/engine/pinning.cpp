#include "daemon/engine/pinning.hpp"

#include <fmt/core.h>
#include <pthread.h>

#include <future>

namespace agentgpu::daemon {
namespace {

void pin(pthread_t thread, int first_cpu, uint32_t shard) {
  const int cpu = first_cpu + static_cast<int>(shard);
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  const int error = ::pthread_setaffinity_np(thread, sizeof set, &set);
  if (error == 0) return;
  const std::string whose = shard == 0 ? "" : fmt::format(", and so shard {} on CPU {}", shard + 1, cpu);
  throw std::runtime_error(
      fmt::format("--engine-cpu puts the engine on CPU {}{}, {}", first_cpu, whose,
                  error == EINVAL ? "which this machine lacks or this process may not use"
                                  : "which the system refuses: " + std::generic_category().message(error)));
}

}  // namespace

// It has to try: an isolated CPU is outside the inherited mask, and yet a thread can be pinned to it.
void check_cpus(int first_cpu, uint32_t shards) {
  std::async(std::launch::async, [=] {
    for (uint32_t shard = 0; shard < shards; ++shard) pin(::pthread_self(), first_cpu, shard);
  }).get();
}

void pin(std::span<std::thread> threads, int first_cpu) {
  for (uint32_t shard = 0; shard < threads.size(); ++shard)
    pin(threads[shard].native_handle(), first_cpu, shard);
}

}  // namespace agentgpu::daemon

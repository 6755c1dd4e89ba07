// What a kernel needs to wait for the host: its memory, and a time to give up.
#pragma once

#include <cstdint>
#include <cuda/atomic>

namespace agentgpu::probes {

template <typename T>
__device__ cuda::atomic_ref<T, cuda::thread_scope_system> host_word(T& word) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(word);
}

inline __device__ int64_t gpu_ns() {
  int64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns) : : "memory");
  return ns;
}

}  // namespace agentgpu::probes

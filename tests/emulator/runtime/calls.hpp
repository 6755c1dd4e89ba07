// What the stand-in's functions have in common.
#pragma once

#include <cuda_runtime_api.h>

#include <type_traits>

#include "tests/emulator/runtime/context.hpp"

namespace agentgpu::emulator {

// Adds the files and lines of the host's calls.
[[noreturn]] void abort_in_call(const std::exception& fault);

// `action(context)` returns an error code, or nothing.
template <typename Action>
cudaError_t call(Action action) try {
  const LockedContext context;
  if constexpr (std::is_void_v<decltype(action(*context))>) {
    action(*context);
    return cudaSuccess;
  } else {
    return action(*context);
  }
} catch (const std::exception& fault) {
  abort_in_call(fault);
}

// For a call that a GPU may hold back until its kernels have ended.
template <typename Action>
cudaError_t call_when_idle(const char* name, Action action) {
  for (;;) {
    const cudaError_t error = call([&](Context& context) {
      if (!context.device.is_busy()) return action(context);
      if (!context.options.may_wait) throw Fault("{} would wait for the running kernel", name);
      context.device.run(context.options.slice);
      return cudaErrorNotReady;
    });
    if (error != cudaErrorNotReady) return error;
  }
}

Stream& stream_of(cudaStream_t stream);
Launch make_launch(Context& context, const void* stub, dim3 grid, dim3 block, void** arguments,
                   size_t shared_bytes);

}  // namespace agentgpu::emulator

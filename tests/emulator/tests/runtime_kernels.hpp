#pragma once

#include <cuda_runtime_api.h>

namespace agentgpu::emulator {

// Thread i of the grid stores `first + i` in `to[i]`.
void launch_count(int* to, int first, unsigned blocks, unsigned threads, cudaStream_t stream);
// Adds 1 to `flag[1]`, and stays until `flag[0]` is set.
void launch_wait(int* flag, cudaStream_t stream);
// Writes that byte of its dynamic shared memory, for which the first reserves room.
cudaError_t reserve_shared(int bytes);
void launch_touch_shared(unsigned byte, size_t shared_bytes, cudaStream_t stream);

}  // namespace agentgpu::emulator

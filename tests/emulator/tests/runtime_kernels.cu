#include "tests/emulator/tests/runtime_kernels.hpp"

namespace agentgpu::emulator {
namespace {

__global__ void count(int* to, int first) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  to[i] = first + static_cast<int>(i);
}

__global__ void wait(volatile int* flag) {
  flag[1] = flag[1] + 1;
  while (flag[0] == 0) {
  }
}

__global__ void touch_shared(unsigned byte) {
  extern __shared__ volatile char bytes[];
  bytes[byte] = 1;
}

}  // namespace

cudaError_t reserve_shared(int bytes) {
  return cudaFuncSetAttribute(touch_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

void launch_touch_shared(unsigned byte, size_t shared_bytes, cudaStream_t stream) {
  touch_shared<<<1, 1, shared_bytes, stream>>>(byte);
}

void launch_count(int* to, int first, unsigned blocks, unsigned threads, cudaStream_t stream) {
  count<<<blocks, threads, 0, stream>>>(to, first);
}

void launch_wait(int* flag, cudaStream_t stream) { wait<<<1, 1, 0, stream>>>(flag); }

}  // namespace agentgpu::emulator

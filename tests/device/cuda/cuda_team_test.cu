// What no test of the scheduler lasts long enough to ask of the kernel's team.
#include <doctest/doctest.h>

#include "device/cuda/cuda_team.cuh"

namespace agentgpu::device {
namespace {

__global__ void count_in_every_lane(uint64_t start, uint64_t amount, uint64_t* result) {
  __shared__ uint64_t counter;
  if (threadIdx.x == 0) counter = start;
  __syncthreads();
  CudaTeam::count(counter, amount);
  __syncthreads();
  if (threadIdx.x == 0) *result = counter;
}

uint64_t counted(uint64_t start, uint64_t amount) {
  cudaStream_t stream = nullptr;
  uint64_t* on_device = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaMalloc(&on_device, sizeof *on_device);
  count_in_every_lane<<<1, CudaTeam::kLanes, 0, stream>>>(start, amount, on_device);
  while (cudaStreamQuery(stream) == cudaErrorNotReady) {
  }
  uint64_t result = 0;
  REQUIRE(cudaMemcpyAsync(&result, on_device, sizeof result, cudaMemcpyDeviceToHost, stream) == cudaSuccess);
  cudaFree(on_device);
  cudaStreamDestroy(stream);
  return result;
}

TEST_CASE("a counter carries into its upper half, and borrows from it") {
  constexpr uint64_t kHalf = uint64_t{1} << 32;
  for (const uint64_t start : {uint64_t{0}, kHalf - 100, kHalf + 100, 7 * kHalf - 1}) {
    for (const uint64_t amount : {uint64_t{0}, uint64_t{1}, -uint64_t{1}, kHalf - 1, kHalf + 3}) {
      CAPTURE(start);
      CAPTURE(amount);
      CHECK(counted(start, amount) == start + CudaTeam::kLanes * amount);
    }
  }
}

}  // namespace
}  // namespace agentgpu::device

#include "device/cuda_team.cuh"
#include "device/kernel.cuh"
#include "device/scheduler.hpp"

namespace agentgpu::device {

__global__ void __launch_bounds__(CudaTeam::kLanes, 1)
    scheduler_kernel(const __grid_constant__ Shard launched) {
  // Every phase reads these, and many add to the state's counters.
  __shared__ Shard shard;
  __shared__ State state;
  __shared__ CudaTeam::Storage storage;

  CudaTeam team(storage);
  team.one([&] {
    state = *launched.state;
    shard = launched;
    shard.state = &state;
  });
  Scheduler<CudaTeam>(team, shard).serve([](int64_t, bool) {});
  team.one([&] { *launched.state = state; });
}

cudaError_t launch_scheduler(const Shard& shard, cudaStream_t stream) {
  cudaGetLastError();  // Forget what an earlier call left, so that the answer is about this launch.
  scheduler_kernel<<<1, CudaTeam::kLanes, 0, stream>>>(shard);
  return cudaGetLastError();
}

}  // namespace agentgpu::device

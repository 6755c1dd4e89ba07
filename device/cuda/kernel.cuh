// The kernel's entry points, for the host.
#pragma once

#include <cuda_runtime.h>

#include <span>

#include "device/shard.hpp"

namespace agentgpu::device {

// Reserves the shared memory that the kernel was built to use on this GPU, and says how much that is.
cudaError_t prepare_scheduler(uint32_t& shared_bytes);

// Starts the persistent kernel: a block for each shard, which stays until it is idle or asked to stop.
cudaError_t launch_scheduler(std::span<const Shard> shards, bool sets_clock, uint32_t shared_bytes,
                             cudaStream_t stream);

}  // namespace agentgpu::device

// The kernel's entry points, for the host.
#pragma once

#include <cuda_runtime.h>

#include <span>

#include "device/shard.hpp"

namespace agentgpu::device {

// Starts the persistent kernel: a block for each shard, which stays until it is idle or asked to stop.
cudaError_t launch_scheduler(std::span<const Shard> shards, bool sets_clock, cudaStream_t stream);

}  // namespace agentgpu::device

#pragma once

#include <cuda_runtime.h>

#include "device/shard.hpp"

namespace agentgpu::device {

// Starts the persistent kernel: one block, which stays until it is idle or asked to stop.
cudaError_t launch_scheduler(const Shard& shard, cudaStream_t stream);

}  // namespace agentgpu::device

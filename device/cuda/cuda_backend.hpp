// The backend that runs the shards as the blocks of one persistent kernel.
#pragma once

#include <chrono>
#include <memory>

#include "device/cuda/gpu.hpp"
#include "device/host/backend.hpp"

namespace agentgpu::device {

inline constexpr std::chrono::milliseconds kGpuPatience{10'000};

// Runs the scheduler as the persistent kernel. `run` throws GpuError on a fault, or if for `patience` some
// block makes no round, or the kernel should end and doesn't. The backend is then of no further use. If the
// observer throws, the kernel is stopped for good before `run` does.
std::unique_ptr<Backend> make_cuda_backend(std::shared_ptr<Gpu> gpu,
                                           std::chrono::milliseconds patience = kGpuPatience,
                                           std::chrono::microseconds nap = kPollPeriod);

}  // namespace agentgpu::device

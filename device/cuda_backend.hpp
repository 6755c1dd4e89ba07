#pragma once

#include <chrono>
#include <memory>

#include "device/backend.hpp"
#include "device/gpu.hpp"

namespace agentgpu::device {

// Runs the scheduler as the persistent kernel. A kernel that should end, and has not after
// `patience`, makes `run` throw GpuError, as does a fault. The backend is then of no further use.
std::unique_ptr<Backend> make_cuda_backend(std::shared_ptr<Gpu> gpu,
                                           std::chrono::milliseconds patience = std::chrono::seconds(20));

}  // namespace agentgpu::device

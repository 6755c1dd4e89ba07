// Takes the place of gpu.cpp in a build without nvcc.
#include "device/cuda/gpu.hpp"

namespace agentgpu::device {

std::shared_ptr<Gpu> open_gpu() { throw GpuError("this build has no CUDA engine"); }

}  // namespace agentgpu::device

// The GPU of a test program. One links either real_gpu.cpp or emulated_gpu.cpp.
#pragma once

#include <cstdint>
#include <memory>

#include "device/cuda/gpu.hpp"

namespace agentgpu::test {

// Always the same one, since closing it would reset the device. An emulated one takes the seed for its order
// of lanes. Throws GpuError if there is none.
std::shared_ptr<device::Gpu> shared_gpu(uint64_t seed);

// Moves the kernel's marks to `device::marks_reached`. Returns false if this kernel makes none.
bool fetch_kernel_marks();

}  // namespace agentgpu::test

#include "tests/support/gpu.hpp"

namespace agentgpu::test {

std::shared_ptr<device::Gpu> shared_gpu(uint64_t /*seed*/) {
  static const std::shared_ptr<device::Gpu> gpu = device::open_gpu();
  return gpu;
}

bool fetch_kernel_marks() { return false; }

}  // namespace agentgpu::test

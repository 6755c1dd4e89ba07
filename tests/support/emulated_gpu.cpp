#include "tests/emulator/runtime/context.hpp"
#include "tests/support/gpu.hpp"

namespace agentgpu::test {

std::shared_ptr<device::Gpu> shared_gpu(uint64_t seed) {
  static const std::shared_ptr<device::Gpu> gpu = device::open_gpu();
  const emulator::LockedContext context;
  context->device.machine.random.seed(seed);
  context->options.runs_unasked = false;
  return gpu;
}

bool fetch_kernel_marks() {
  const emulator::LockedContext context;
  const auto events = std::exchange(context->device.machine.events, {});
  for (size_t i = 0; i < events.size(); ++i) {
    if (events[i] > 0) device::marks_reached.at(i) = true;
  }
  return !context->kernels.has_replacement();
}

}  // namespace agentgpu::test

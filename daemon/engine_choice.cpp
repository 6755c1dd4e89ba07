#include "daemon/engine_choice.hpp"

#include "daemon/self_test.hpp"
#include "device/cpu_backend.hpp"
#include "device/cuda_backend.hpp"

namespace agentgpu::daemon {
namespace {

EngineChoice take_cpu(const device::Settings& settings, std::string reason) {
  return {std::make_unique<device::Engine>(device::make_cpu_backend(), settings), std::move(reason)};
}

EngineChoice take_gpu(const std::shared_ptr<device::Gpu>& gpu, EngineWish wish,
                      const device::Settings& settings) {
  const device::Gpu::Facts facts = gpu->facts();
  if (facts.has_display_watchdog) {
    throw device::GpuError(facts.name + " drives a display, whose watchdog would kill a resident kernel");
  }
  // That costs speed and not correctness, so it is the operator's to overrule.
  if (facts.is_time_sliced && wish == EngineWish::kAuto) {
    throw device::GpuError(facts.name + " would be time-sliced with another process");
  }
  try {
    self_test(device::make_cuda_backend(gpu));
  } catch (const std::exception& error) {
    throw device::GpuError(facts.name + " failed the self-test: " + error.what());
  }
  return {std::make_unique<device::Engine>(device::make_cuda_backend(gpu), settings),
          facts.name + " passed the self-test"};
}

}  // namespace

EngineChoice choose_engine(EngineWish wish, const device::Settings& settings, const OpenGpu& open_gpu) {
  if (wish == EngineWish::kCpu) return take_cpu(settings, "asked for with --engine cpu");
  try {
    return take_gpu(open_gpu(), wish, settings);
  } catch (const device::GpuError& error) {
    if (wish == EngineWish::kCuda) throw device::GpuError(std::string("--engine cuda: ") + error.what());
    return take_cpu(settings, error.what());
  }
}

}  // namespace agentgpu::daemon

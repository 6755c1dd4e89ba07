#include "daemon/engine/engine_choice.hpp"

#include <fmt/core.h>

#include "device/cpu/cpu_backend.hpp"

namespace agentgpu::daemon {
namespace {

EngineChoice take_gpu(const std::shared_ptr<device::Gpu>& gpu, RequestedEngine requested,
                      const EngineUse& use, std::chrono::milliseconds patience) {
  const uint32_t shards = use.settings.shards;
  const device::Gpu::Facts facts = gpu->facts();
  if (facts.has_display_watchdog) {
    throw device::GpuError(facts.name + " drives a display, whose watchdog would kill a resident kernel");
  }
  // A block without a multiprocessor of its own would start only when another ends.
  if (facts.multiprocessors < shards) {
    throw device::GpuError(fmt::format("{} has {} multiprocessors, too few for {} shards", facts.name,
                                       facts.multiprocessors, shards));
  }
  // That costs speed and not correctness, so it is the operator's to overrule.
  if (facts.is_time_sliced && requested == RequestedEngine::kAuto) {
    throw device::GpuError(facts.name + " would be time-sliced with another process");
  }
  const auto make_backend = [&] { return device::make_cuda_backend(gpu, patience); };
  try {
    self_test(make_backend, use);
  } catch (const std::exception& error) {
    throw device::GpuError(facts.name + " failed the self-test: " + error.what());
  }
  return {make_backend(), facts.name + " passed the self-test"};
}

}  // namespace

const std::map<std::string, bool device::Tuning::*>& tuning_names() {
  using device::Tuning;
  static const std::map<std::string, bool Tuning::*> names{{"short_rounds", &Tuning::short_rounds},
                                                           {"fetch_records", &Tuning::fetch_records},
                                                           {"shared_programs", &Tuning::shared_programs},
                                                           {"joined_writes", &Tuning::joined_writes}};
  return names;
}

EngineChoice choose_engine(RequestedEngine requested, const OpenGpu& open_gpu, const EngineUse& use,
                           std::chrono::milliseconds patience) {
  if (requested == RequestedEngine::kCpu) return {device::make_cpu_backend(), "asked for with --engine cpu"};
  try {
    return take_gpu(open_gpu(), requested, use, patience);
  } catch (const device::GpuError& error) {
    if (requested == RequestedEngine::kCuda)
      throw device::GpuError(std::string("--engine cuda: ") + error.what());
    return {device::make_cpu_backend(), error.what()};
  }
}

}  // namespace agentgpu::daemon

// Every mechanism of the study, by name.
#pragma once

#include <vector>

#include "device/cpu/cpu_backend.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "perf/mechanisms/cpu_core.hpp"
#include "perf/mechanisms/scheduler.hpp"

#ifdef AGENTGPU_HAS_CUDA
#include "perf/mechanisms/on_gpu.hpp"
#endif

namespace agentgpu::mechanisms {

inline void require_gpu() {
#ifdef AGENTGPU_HAS_CUDA
  try {
    probes::require_gpu();
  } catch (const probes::NoGpu& absence) {
    throw Skip(absence.what());
  }
#else
  throw Skip("this program was built without nvcc");
#endif
}

inline std::unique_ptr<device::Backend> make_backend(std::string_view engine, Launch launch) {
  if (engine == "cpu") return device::make_cpu_backend();
  require_gpu();
  // It lives as long as the process, since its end would reset the device under the other mechanisms.
  static const std::shared_ptr<device::Gpu> gpu = device::open_gpu();
  // A host that launches each round would not nap while it runs.
  const auto nap = launch == Launch::kOncePerRound ? std::chrono::microseconds{} : device::kPollPeriod;
  return device::make_cuda_backend(gpu, device::kGpuPatience, nap);
}

inline void add_schedulers(std::vector<Entry>& entries, std::string_view engine) {
  for (const Predicate predicate : {Predicate::kAllSessions, Predicate::kOwnSession}) {
    for (const Launch launch : {Launch::kOncePerTrial, Launch::kOncePerRound}) {
      const auto make = [=](const Task& task) {
        return std::make_unique<Scheduler>(task, make_backend(engine, launch), launch, predicate);
      };
      entries.push_back(
          {fmt::format("{}_{}_{}", engine, launch == Launch::kOncePerTrial ? "resident" : "relaunched",
                       predicate == Predicate::kOwnSession ? "chained" : "stepped"),
           engine, predicate, make});
    }
  }
}

template <typename Kind>
Entry entry(const char* name, std::string_view engine) {
  return {name, engine, Predicate::kAllSessions, [engine](const Task& task) {
            if (engine == "cuda") require_gpu();
            return std::make_unique<Kind>(task);
          }};
}

inline std::vector<Entry> catalog() {
  std::vector entries{entry<CpuCore>("cpu_core", "cpu")};
#ifdef AGENTGPU_HAS_CUDA
  entries.push_back(entry<HostRoundTrip>("host_round_trip", "cuda"));
  entries.push_back(entry<TailLaunch>("tail_launch", "cuda"));
  entries.push_back(entry<ConditionalNodes>("conditional_nodes", "cuda"));
  entries.push_back(entry<FixedNestedGraph>("fixed_nested_graph", "cuda"));
  entries.push_back(entry<NoDecision>("no_decision", "cuda"));
  entries.push_back(entry<OneKernel>("one_kernel", "cuda"));
  entries.push_back(entry<PersistentKernel>("persistent_kernel", "cuda"));
#endif
  add_schedulers(entries, "cpu");
  add_schedulers(entries, "cuda");
  return entries;
}

}  // namespace agentgpu::mechanisms

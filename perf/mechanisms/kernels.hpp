// The study's kernels. All take one `Arguments`, and run in blocks of kLanes.
#pragma once

#include <cuda_runtime_api.h>

#include "perf/gpu_probes/kernels.hpp"
#include "perf/mechanisms/workload.hpp"

namespace agentgpu::mechanisms {

// A block of these fits a multiprocessor, however many registers the driver's device functions take.
inline constexpr uint32_t kLanes = 256;

// Device memory that is zero at the start of a run.
struct Scratch {
  uint32_t votes[kEpochsMax];
  cudaError_t launch_error;  // Of a launch from the device.
};

// What a resident kernel puts in its mailbox when it is ready, and what it is sent and answers when done.
inline constexpr uint32_t kReady = 1;
inline constexpr uint32_t kGo = 2;

struct Arguments {
  Setting setting;
  Strip* strips;
  Scratch* scratch;
  probes::Mailbox* mailbox;  // In the host's memory.
  cudaGraphExec_t next[2];   // By body.
  cudaGraphConditionalHandle condition;
};

enum class Kernel {
  // A lane for each session.
  kRunModel,
  kRunTool,
  kRunAllEpochs,  // With several blocks, these two need a cooperative launch.
  kAwaitAndRunAllEpochs,
  // One block counts the votes, and then one lane acts.
  kTellHost,
  kTailLaunch,
  kSetCondition,
  // One lane launches `next[0]`.
  kLaunchChild,
};

// For cudaLaunchKernel, and for a graph's node.
void* address_of(Kernel kernel);

}  // namespace agentgpu::mechanisms

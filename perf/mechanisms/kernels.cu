#include "perf/mechanisms/kernels.hpp"

#include <cooperative_groups.h>

#include "perf/gpu_probes/device.cuh"

namespace agentgpu::mechanisms {
namespace {

using probes::gpu_ns;
using probes::host_word;

// Should the host never send kGo.
constexpr int64_t kWaitNsMax = 5'000'000'000;

__device__ uint32_t lane() { return blockIdx.x * kLanes + threadIdx.x; }

template <Body Which>
__global__ void run_body(Arguments a) {
  put_session(a.strips, lane(), after(Which, session_at(a.strips, lane())));
}

// For the whole block.
__device__ Body decide(const Arguments& a) {
  uint32_t votes = 0;
#pragma unroll 16
  for (uint32_t i = threadIdx.x; i < a.setting.sessions; i += kLanes)
    votes += vote(session_at(a.strips, i).hash);
  return body_for(__syncthreads_count(votes % 2));
}

__device__ void launch_graph(const Arguments& a, cudaGraphExec_t graph, cudaStream_t mode) {
  const cudaError_t error = cudaGraphLaunch(graph, mode);
  if (error != cudaSuccess) a.scratch->launch_error = error;
}

// The host reads it once the stream is idle.
__global__ void tell_host(Arguments a) {
  const Body body = decide(a);
  if (threadIdx.x == 0) a.mailbox->pong = body;
}

__global__ void tail_launch(Arguments a) {
  const Body body = decide(a);
  if (threadIdx.x == 0)
    launch_graph(a, body == kTool ? a.next[kTool] : a.next[kModel], cudaStreamGraphTailLaunch);
}

__global__ void set_condition(Arguments a) {
  const Body body = decide(a);
  if (threadIdx.x == 0) cudaGraphSetConditional(a.condition, body);
}

__global__ void launch_child(Arguments a) { launch_graph(a, a.next[0], cudaStreamGraphFireAndForget); }

__device__ void meet_all_lanes() {
  if (gridDim.x == 1) return __syncthreads();
  cooperative_groups::this_grid().sync();
}

// For the whole grid. Each epoch has its own `total`, so none is cleared while a late block reads it.
__device__ uint32_t count_votes(uint32_t own, uint32_t& total) {
  const uint32_t in_block = __syncthreads_count(own);
  if (gridDim.x == 1) return in_block;
  // Relaxed, since the barrier orders them.
  const cuda::atomic_ref<uint32_t, cuda::thread_scope_device> shared(total);
  if (threadIdx.x == 0) shared.fetch_add(in_block, cuda::memory_order_relaxed);
  meet_all_lanes();
  return shared.load(cuda::memory_order_relaxed);
}

__device__ void run_epochs(const Arguments& a) {
  Session session = session_at(a.strips, lane());
  for (uint32_t epoch = 0; epoch < a.setting.epochs; ++epoch) {
    session = after(body_for(count_votes(vote(session.hash), a.scratch->votes[epoch])), session);
  }
  put_session(a.strips, lane(), session);
}

__global__ void run_all_epochs(Arguments a) { run_epochs(a); }

// The orders here and below pair with those in `probes::exchange`. Returns false if it gave up.
__device__ bool await_go(probes::Mailbox& mailbox) {
  host_word(mailbox.pong).store(kReady, cuda::memory_order_release);
  for (const int64_t end_ns = gpu_ns() + kWaitNsMax; gpu_ns() < end_ns;) {
    if (host_word(mailbox.ping).load(cuda::memory_order_acquire) == kGo) return true;
  }
  return false;
}

// Every lane reaches every barrier, also if the first gave up. It then withholds the answer.
__global__ void await_and_run_all_epochs(Arguments a) {
  meet_all_lanes();
  const bool answers = lane() == 0 && await_go(*a.mailbox);
  meet_all_lanes();
  run_epochs(a);
  meet_all_lanes();
  if (answers) host_word(a.mailbox->pong).store(kGo, cuda::memory_order_release);
}

}  // namespace

void* address_of(Kernel kernel) {
  const auto address = [](void (*function)(Arguments)) { return reinterpret_cast<void*>(function); };
  switch (kernel) {
    case Kernel::kRunModel: return address(run_body<kModel>);
    case Kernel::kRunTool: return address(run_body<kTool>);
    case Kernel::kRunAllEpochs: return address(run_all_epochs);
    case Kernel::kAwaitAndRunAllEpochs: return address(await_and_run_all_epochs);
    case Kernel::kTellHost: return address(tell_host);
    case Kernel::kTailLaunch: return address(tail_launch);
    case Kernel::kSetCondition: return address(set_condition);
    case Kernel::kLaunchChild: return address(launch_child);
  }
  return nullptr;
}

}  // namespace agentgpu::mechanisms

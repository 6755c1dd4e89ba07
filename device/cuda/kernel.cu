// The persistent kernel: each block runs `Scheduler` for one shard.
#include <algorithm>
#include <array>

#include "device/cuda/cuda_team.cuh"
#include "device/cuda/kernel.cuh"
#include "device/scheduler.hpp"

namespace agentgpu::device {

using Shards = std::array<Shard, limits::kShards>;

constexpr uint32_t kProgramRoomBytes = 16 << 10;
static_assert(kProgramRoomBytes + sizeof(CudaTeam::Storage) + sizeof(Shard) + sizeof(State) <=
              kSharedVariableBytes);
constexpr int64_t kClockPatienceNs = 1'000'000'000;

// Moves the tables that every step reads into `room`, as many as fit. They change only between launches.
AGENTGPU_LANE void move_programs(const CudaTeam& team, Shard& shard, char* room) {
  uint32_t used = 0;
  const auto move = [&]<typename T>(T*& table, uint32_t bytes) {
    if (bytes > kProgramRoomBytes - used) return;
    mark<Mark::kSharedPrograms>();
    T* const copy = reinterpret_cast<T*>(room + used);
    team.each(bytes / sizeof(T), [&](uint32_t i) { copy[i] = table[i]; });
    team.one([&] { table = copy; });
    used += (bytes + alignof(StateEntry) - 1) / alignof(StateEntry) * alignof(StateEntry);
  };
  move(shard.tables.code, shard.hot_bytes.code);
  move(shard.tables.states, shard.hot_bytes.states);
  move(shard.tables.route_code, shard.hot_bytes.route_code);
  move(shard.tables.compiled_routes, shard.hot_bytes.compiled_routes);
  move(shard.tables.dispatch, shard.hot_bytes.dispatch);
  move(shard.tables.events, shard.hot_bytes.events);
}

// The host's time may be old by the start of a launch. The clock would lag by as much, and a timer would
// start before its input was sent. But a value is fresh when it changes, and of two, the second was taken
// after we began.
AGENTGPU_LANE void set_clock(FollowingClock& clock, int64_t& host_ns) {
  const int64_t give_up_ns = CudaTeam::timer_ns() + kClockPatienceNs;
  int64_t last_ns = CudaTeam::peek(host_ns);
  for (uint32_t changes = 0; changes < 2 && CudaTeam::timer_ns() < give_up_ns;) {
    const int64_t seen_ns = CudaTeam::peek(host_ns);
    if (seen_ns == last_ns) continue;
    CudaTeam::now_ns(clock, last_ns = seen_ns);
    ++changes;
  }
}

__global__ void __launch_bounds__(CudaTeam::kLanes, 1)
    scheduler_kernel(const __grid_constant__ Shards shards, bool sets_clock) {
  const Shard& launched = shards[blockIdx.x];
  __shared__ Shard shard;  // Every section reads it.
  __shared__ CudaTeam::Storage storage;
  __shared__ __align__(alignof(StateEntry)) char program_room[kProgramRoomBytes];

  CudaTeam team(storage);
  team.one([&] {
    shard = launched;
    *shard.state = *shard.state.original;
    if (sets_clock) set_clock(shard.state->clock, shard.control->host_ns);
  });
  if (shard.tuning.shared_programs) move_programs(team, shard, program_room);
  Scheduler<CudaTeam>(team, shard).serve([](int64_t, bool) {});
  team.one([&] { *shard.state.original = *shard.state; });
}

cudaError_t prepare_scheduler(uint32_t& shared_bytes) {
  cudaFuncAttributes chosen{};
  if (const cudaError_t error = cudaFuncGetAttributes(&chosen, scheduler_kernel); error != cudaSuccess)
    return error;
  shared_bytes = Scratch::shared_bytes(chosen.ptxVersion);
  return cudaFuncSetAttribute(scheduler_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
}

cudaError_t launch_scheduler(std::span<const Shard> shards, bool sets_clock, uint32_t shared_bytes,
                             cudaStream_t stream) {
  Shards all{};
  std::copy(shards.begin(), shards.end(), all.begin());
  cudaGetLastError();  // Forget what an earlier call left, so that the answer is about this launch.
  scheduler_kernel<<<static_cast<unsigned>(shards.size()), CudaTeam::kLanes, shared_bytes, stream>>>(
      all, sets_clock);
  return cudaGetLastError();
}

}  // namespace agentgpu::device

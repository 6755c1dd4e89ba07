#include "perf/gpu_probes/kernels.hpp"

#include "perf/gpu_probes/device.cuh"

namespace agentgpu::probes {
namespace {

constexpr uint32_t kLanes = 1024;

// libcu++ has no load of 16 bytes.
__device__ Piece load_piece(const Piece& from) {
  Piece p;
  asm volatile("ld.relaxed.sys.v2.u64 {%0, %1}, [%2];" : "=l"(p.low), "=l"(p.high) : "l"(&from) : "memory");
  return p;
}

__global__ void echo(Mailbox* mailbox, bool tells_time) {
  const int64_t end_ns = gpu_ns() + kKernelLifeNs;
  uint32_t answered = 0;
  while (gpu_ns() < end_ns) {
    // The acquire and the release pair with those in `exchange`.
    const uint32_t ping = host_word(mailbox->ping).load(cuda::memory_order_acquire);
    if (ping == Mailbox::kStop) return;
    if (ping == answered) continue;
    if (tells_time) mailbox->gpu_ns = gpu_ns();
    host_word(mailbox->pong).store(ping, cuda::memory_order_release);
    answered = ping;
  }
}

// For the whole block: waits until the host's `index` is other than `stuck`, and returns it. Returns
// `stuck` if it is time to stop. A barrier must come before the next call.
__device__ uint32_t await_host(Pipe& pipe, uint32_t& index, uint32_t stuck, int64_t end_ns) {
  __shared__ uint32_t for_all;
  if (threadIdx.x == 0) {
    uint32_t seen = stuck;
    while (gpu_ns() < end_ns) {
      // Pairs with the host's release of this index, in records.cpp.
      seen = host_word(index).load(cuda::memory_order_acquire);
      // Relaxed, since the flag publishes nothing.
      if (seen != stuck || host_word(pipe.stop).load(cuda::memory_order_relaxed) != 0) break;
    }
    for_all = seen;
  }
  __syncthreads();
  return for_all;
}

// For the whole block: once every lane is done with its slots, hands them to the host's acquire.
__device__ void release_to_host(uint32_t& index, uint32_t value) {
  __syncthreads();
  if (threadIdx.x == 0) host_word(index).store(value, cuda::memory_order_release);
}

__global__ void __launch_bounds__(kLanes) consume(Pipe* pipe, uint32_t records) {
  __shared__ unsigned long long wrong_pieces;
  if (threadIdx.x == 0) wrong_pieces = 0;
  const int64_t end_ns = gpu_ns() + kKernelLifeNs;
  for (uint32_t head = 0; head < records;) {
    const uint32_t tail = await_host(*pipe, pipe->ring.tail, head, end_ns);
    if (tail == head) break;
    for (uint32_t i = threadIdx.x; i < (tail - head) * kPieces; i += blockDim.x) {
      // The newest record first: if any is late, it is that one.
      const uint32_t record = tail - 1 - i / kPieces;
      const Piece seen = load_piece(pipe->ring.at(record).pieces[i % kPieces]);
      if (!is_right(seen, record, i % kPieces)) atomicAdd(&wrong_pieces, 1ULL);
    }
    release_to_host(pipe->ring.head, tail);
    head = tail;
  }
  if (threadIdx.x == 0) pipe->wrong_pieces = wrong_pieces;
}

__global__ void __launch_bounds__(kLanes) produce(Pipe* pipe, uint32_t records) {
  const int64_t end_ns = gpu_ns() + kKernelLifeNs;
  for (uint32_t tail = 0; tail < records;) {
    const uint32_t head_when_full = tail - Pipe::kSlots;
    const uint32_t head = await_host(*pipe, pipe->ring.head, head_when_full, end_ns);
    if (head == head_when_full) break;
    const uint32_t end = batch_end(head, tail, records);
    for (uint32_t i = threadIdx.x; i < (end - tail) * kPieces; i += blockDim.x) {
      const uint32_t record = tail + i / kPieces;
      pipe->ring.at(record).pieces[i % kPieces] = piece_to_send(record, i % kPieces);
    }
    release_to_host(pipe->ring.tail, end);
    tail = end;
  }
}

template <typename Operation>
__device__ int64_t time_repeats_ns(Operation operation) {
  const int64_t start_ns = gpu_ns();
#pragma unroll 1
  for (uint32_t i = 0; i < Costs::kRepeats; ++i) operation(i);
  return gpu_ns() - start_ns;
}

__device__ int64_t timer_step_ns() {
  int64_t smallest_ns = 0;
  int64_t before_ns = gpu_ns();
  for (uint32_t i = 0; i < 1'000'000; ++i) {
    const int64_t now_ns = gpu_ns();
    const int64_t step_ns = now_ns - before_ns;
    if (step_ns > 0 && (smallest_ns == 0 || step_ns < smallest_ns)) smallest_ns = step_ns;
    before_ns = now_ns;
  }
  return smallest_ns;
}

__global__ void time_costs(Costs* costs) {
  // This goes first, so that the GPU is out of its idle clocks for the rest.
  const int64_t step_ns = timer_step_ns();
  const auto word = host_word(costs->word);
  // The next address depends on each answer, so polls can't overlap. The word is still 0 here.
  uint32_t* polled = &costs->word;
  const int64_t polls_ns =
      time_repeats_ns([&](uint32_t) { polled += host_word(*polled).load(cuda::memory_order_acquire); });
  const int64_t release_ns = time_repeats_ns([&](uint32_t i) { word.store(i, cuda::memory_order_release); });
  const int64_t fenced_ns = time_repeats_ns([&](uint32_t i) {
    word.store(i, cuda::memory_order_relaxed);
    cuda::atomic_thread_fence(cuda::memory_order_seq_cst, cuda::thread_scope_system);
  });
  costs->polls_ns = polls_ns;
  costs->release_stores_ns = release_ns;
  costs->fenced_stores_ns = fenced_ns;
  costs->timer_step_ns = step_ns;
}

__global__ void burn(uint32_t* sink, uint32_t iterations) {
  uint32_t x = 2 * threadIdx.x + 1;
  for (uint32_t i = 0; i < iterations; ++i) x = x * x + 2;
  if (x == 0) *sink = x;  // Never, since it stays odd.
}

}  // namespace

void launch_echo(Mailbox* mailbox, bool tells_time, cudaStream_t stream) {
  echo<<<1, 1, 0, stream>>>(mailbox, tells_time);
}

void launch_consume(Pipe* pipe, uint32_t records, cudaStream_t stream) {
  consume<<<1, kLanes, 0, stream>>>(pipe, records);
}

void launch_produce(Pipe* pipe, uint32_t records, cudaStream_t stream) {
  produce<<<1, kLanes, 0, stream>>>(pipe, records);
}

void launch_costs(Costs* costs, cudaStream_t stream) { time_costs<<<1, 1, 0, stream>>>(costs); }

void launch_burn(uint32_t* sink, uint32_t iterations, uint32_t multiprocessors, cudaStream_t stream) {
  burn<<<8 * multiprocessors, 256, 0, stream>>>(sink, iterations);
}

}  // namespace agentgpu::probes

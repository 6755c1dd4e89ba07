// The probes' kernels, and the host memory that they share with the CPU.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "shm/segment.hpp"

namespace agentgpu::probes {

// A kernel that waits for the host gives up after this long, should its stop flag never come.
inline constexpr int64_t kKernelLifeNs = 30'000'000'000;

struct Mailbox {
  static constexpr uint32_t kStop = 0xFFFF'FFFF;

  alignas(shm::kApart) uint32_t ping;  // The host's: a new number to answer, or kStop.
  alignas(shm::kApart) uint32_t pong;  // The kernel's: the last number that it saw.
  int64_t gpu_ns;                      // When it saw it, if it was launched to say.
};

// Kernels move a record in four of these, one for each of four adjacent lanes.
struct alignas(16) Piece {
  uint64_t low;
  uint64_t high;
};
inline constexpr uint32_t kPieces = 4;

struct alignas(64) Record {
  Piece pieces[kPieces];
};

struct Pipe {
  static constexpr uint32_t kSlots = limits::kInputSlots;

  alignas(shm::kApart) uint32_t stop;
  alignas(shm::kApart) uint64_t wrong_pieces;  // Found by `consume`; valid once it has ended.
  shm::Ring<Record, kSlots> ring;
};

// No two pieces of a run are the same, and none is zero, so a stale or misplaced one always shows.
constexpr Piece piece_of(uint32_t record, uint32_t piece) {
  const uint64_t low = (uint64_t{record} * kPieces + piece + 1) * 0x9E37'79B9'7F4A'7C15;
  return {low, ~low};
}

constexpr bool is_right(Piece seen, uint32_t record, uint32_t piece) {
  const Piece expected = piece_of(record, piece);
  return seen.low == expected.low && seen.high == expected.high;
}

// Producers send one piece stale on purpose: a consumer that misses it proves nothing.
constexpr Piece piece_to_send(uint32_t record, uint32_t piece) {
  const bool is_planted = record == 3 * Pipe::kSlots + 5 && piece == kPieces - 1;
  return piece_of(is_planted ? record - Pipe::kSlots : record, piece);
}

// Where a producer's next batch ends. Sizes vary from 1 to 1,024, so that the two sides fall in and out
// of step, and the consumer often reads what was written a moment ago.
constexpr uint32_t batch_end(uint32_t head, uint32_t tail, uint32_t records) {
  const uint32_t wanted = tail + 1 + (tail * 0x9E37'79B9 >> 22);
  const uint32_t possible = head + Pipe::kSlots < records ? head + Pipe::kSlots : records;
  return wanted < possible ? wanted : possible;
}

// Each time is the total of kRepeats.
struct Costs {
  static constexpr uint32_t kRepeats = 20'000;

  alignas(shm::kApart) uint32_t word;  // What is polled and stored to.
  alignas(shm::kApart) int64_t polls_ns;
  int64_t release_stores_ns;
  int64_t fenced_stores_ns;
  int64_t timer_step_ns;  // The smallest seen; 0 if the timer stood still.
};

// Each of these launches a kernel on device addresses, and leaves any error to cudaGetLastError.
void launch_echo(Mailbox* mailbox, bool tells_time, cudaStream_t stream);
void launch_consume(Pipe* pipe, uint32_t records, cudaStream_t stream);
void launch_produce(Pipe* pipe, uint32_t records, cudaStream_t stream);
void launch_costs(Costs* costs, cudaStream_t stream);
// Arithmetic on every multiprocessor.
void launch_burn(uint32_t* sink, uint32_t iterations, uint32_t multiprocessors, cudaStream_t stream);

}  // namespace agentgpu::probes

// The memory that one client shares with one shard. Every word has a single writer, because a
// GPU can load and store host memory atomically but not read-modify-write it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "shm/records.hpp"
#include "shm/slot_set.hpp"

namespace agentgpu::shm {

// Processors fetch cache lines in pairs, so words of different writers keep this far apart.
inline constexpr size_t kApart = 128;

// Where a new client's indexes start. From 0 a busy one would take minutes to wrap them, and no test would.
inline constexpr uint32_t kFirstPosition = -uint32_t{100};

// One producer, one consumer. The indexes only count up, and wrap at 2^32.
template <typename Slot, uint32_t Slots>
struct Ring {
  alignas(kApart) uint32_t tail;  // The producer's: slots before it are written.
  alignas(kApart) uint32_t head;  // The consumer's: slots before it may be written again.
  alignas(kApart) std::array<Slot, Slots> slots;

  constexpr Slot& at(uint32_t index) { return slots[index % Slots]; }
};

// Why the daemon no longer serves a client.
enum class Closure : uint32_t { kNone, kBadInputTail, kBadDecisionHead, kBadDoorbell, kDaemonStopped };

// Set in `Segment::parked` when the engine has work for this client but no room for the decisions.
inline constexpr uint32_t kWantsRoom = 1;

struct Segment {
  // 0 while the engine polls. Otherwise a number that differs from one parking to the next, so that
  // a client rings the doorbell once for each.
  alignas(kApart) uint32_t parked;
  uint32_t closure;        // A `Closure`.
  uint32_t wants_times;    // Set before the client gets the segment, if the policy has a deadline.
  uint32_t has_left;       // Set once the client has hung up: its events wait no longer.
  uint32_t sample_wanted;  // The daemon raises it to have the next submit timed.
  // 1 while the thread that wakes clients dozes beside a kernel. A client that goes to sleep then rings, or
  // its decision waits for the doze to end. Only the first shard's counts.
  uint32_t dozing;
  // In a cluster, the client reads no decision after this time on `boot_ns`, since its sessions may have gone
  // to another. 0 for no limit. Only the first shard's counts.
  int64_t trusted_until_ns;

  // The client raises it before it sleeps on its socket. The daemon sends one byte for each value. Only
  // the first shard's counts.
  alignas(kApart) uint32_t sleeps;
  struct Sample {
    uint32_t number;  // The `sample_wanted` that this answers. Stored last.
    uint32_t input_tail;
    int64_t submitted_ns;
  } sample;

  Ring<InputSlot, limits::kInputSlots> inputs;
  Ring<DecisionSlot, limits::kDecisionSlots> decisions;

  // The client's, if `wants_times`: when the input in each slot was submitted.
  std::array<int64_t, limits::kInputSlots> submitted_ns;
  // For a client that returns: its inputs past the head that were stepped ahead of a waiting one.
  SlotSet spent;

  // Before the client gets it.
  constexpr void start() { inputs.tail = inputs.head = decisions.tail = decisions.head = kFirstPosition; }
};

static_assert(offsetof(Segment, inputs) == 256 && offsetof(Segment, decisions) == 512 + 64 * 4096);
static_assert(sizeof(Segment) == 768 + 64 * (4096 + 8192) + 8 * 4096 + 512);

}  // namespace agentgpu::shm

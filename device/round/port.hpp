// A port is the scheduler's record of one attached client.
#pragma once

#include <cstdint>

#include "device/cohorts/waiting_state.hpp"
#include "shm/segment.hpp"

namespace agentgpu::device {

// A handle is `generation * limits::kClients + port`, so a departed owner matches no later client.
struct PortBinding {
  shm::Segment* segment;
  shm::Segment* outbox;
  WaitingRing* waiting_ring;  // Null under the eager policy.
  uint32_t handle;            // 0 if the port is free.
  Space space;
};
constexpr uint32_t port_of(uint32_t handle) { return handle % limits::kClients; }

// The scheduler's side of a client's rings. It trusts only these copies of the indexes.
struct alignas(64) Port {
  shm::Segment* segment;
  // Where its decisions and its input ring's head go: the segment itself or, with a journal, a private
  // one, from which the host passes them on once they are on disk.
  shm::Segment* outbox;
  uint32_t attached_handle;
  uint32_t handle;      // The same, until the scheduler drops the client; then 0.
  uint32_t input_head;  // The next to admit.
  uint16_t span;  // The slots before it that the client does not have back: from its oldest waiting event on.
  uint16_t input_slots;   // Unread, at the last poll.
  uint32_t wanted_slots;  // Those of them that there is room to answer.
  uint32_t decision_head;
  uint32_t decision_tail;
  uint32_t published_tail;
  int32_t spare_slots;  // Room that this round has not promised to an input.
  uint16_t turn;        // Its place in `Shard::polled`.
  Queue queue;          // That it serves.
  uint16_t capacity;
  uint16_t held;             // Leases that take up its capacity.
  uint8_t next_input_slots;  // The length of the oldest input, if a round has had too little room for it.
  Space space;
  bool is_pending;  // It gets decisions in this round, or slots back.
  bool has_left;

  [[nodiscard]] constexpr uint32_t freed_head() const { return input_head - span; }
};
static_assert(sizeof(Port) == 64);

// Below this much room in a decision ring, the engine looks for more, and asks for it when it parks.
inline constexpr uint32_t kAmpleRoom = limits::kDecisionSlots / 2;
static_assert(kAmpleRoom / 2 >= shm::kInputSlotsMax * shm::kRoomPerInputSlot, "ample for any one input");

// With those that are kept for the events that wait.
constexpr uint32_t taken_slots(const Port& port) {
  return port.decision_tail - port.decision_head + port.span * shm::kRoomPerWaitingSlot;
}

// The ring's last slot is kept for `decision_flag::kOverflow`.
constexpr uint32_t known_room(const Port& port) {
  constexpr uint32_t kUsable = limits::kDecisionSlots - 1;
  return kUsable - arithmetic::min(taken_slots(port), kUsable);
}

}  // namespace agentgpu::device

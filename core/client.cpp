#include "core/client.hpp"

#include <algorithm>

#include "shm/atomics.hpp"

namespace agentgpu::core {

void Rings::start(shm::Segment& own) {
  segment = &own;
  logged.input_head = logged.decision_tail = delivered_tail = read_head = shm::kFirstPosition;
}

// An input that was stepped before a restart stays spent, even if the new engine has not reached it yet.
void Rings::log(const device::RingPositions& progress, const shm::SlotSet& waiting) {
  const uint32_t old_head = std::exchange(logged, progress).input_head;
  if (progress.span == 0 && spent.is_empty()) return;
  const auto freed = shm::SlotSet::range(old_head, progress.input_head - old_head);
  const auto admitted = shm::SlotSet::range(progress.input_head, progress.span);
  for (size_t i = 0; i < spent.words.size(); ++i)
    spent.words[i] = (spent.words[i] & ~freed.words[i]) | (admitted.words[i] & ~waiting.words[i]);
}

void Rings::update_read_head() {
  if (segment != nullptr) {
    // Relaxed: the scheduler makes its own load before it reuses the room.
    const uint32_t claimed = shm::load(segment->decisions.head, std::memory_order_relaxed);
    const uint32_t unread = logged.decision_tail - claimed;
    if (unread >= logged.decision_tail - delivered_tail && unread <= logged.decision_tail - read_head)
      read_head = claimed;
  }
  read_head = logged.decision_tail - std::min(logged.decision_tail - read_head, limits::kDecisionSlots);
}

uint32_t Rings::decision_tail() const {
  return segment == nullptr || outbox != nullptr
             ? logged.decision_tail
             : shm::load(segment->decisions.tail, std::memory_order_relaxed);
}

bool Rings::has_read(uint32_t former_tail) const {
  // Pairs with the release in `Channel::poll`: it has looked up all that those decisions name.
  const uint32_t head =
      segment != nullptr ? shm::load(segment->decisions.head, std::memory_order_acquire) : read_head;
  return decision_tail() - head <= decision_tail() - former_tail;
}

void Rings::deliver(const device::RingPositions& progress) {
  const uint32_t tail = progress.decision_tail;
  const uint32_t slots = std::min(tail - std::exchange(delivered_tail, tail), limits::kDecisionSlots);
  if (segment == nullptr) return;
  for (uint32_t at = tail - slots; at != tail; ++at) segment->decisions.at(at) = outbox->decisions.at(at);
  // The first pairs with the acquire in `Channel::Rings::has_room`, the second with that in
  // `Channel::poll`. In this order, a client that has an input's decision also has its room back.
  shm::store(segment->inputs.head, progress.input_head, std::memory_order_release);
  shm::store(segment->decisions.tail, tail, std::memory_order_release);
}

void Rings::reattach(shm::Segment& fresh) {
  AGENTGPU_ASSERT(segment == nullptr && delivered_tail == logged.decision_tail);
  segment = &fresh;
  shm::store(fresh.inputs.tail, logged.input_head, std::memory_order_relaxed);  // The socket publishes these.
  shm::store(fresh.decisions.head, read_head, std::memory_order_relaxed);
  fresh.spent = spent;
  delivered_tail = read_head;
  deliver(logged);
}

void Client::name_rings(uint32_t handle) {
  for (uint32_t shard = 0; shard < rings.size(); ++shard) {
    rings[shard].shard = shard;
    rings[shard].logged.handle = handle;
  }
}

void Client::make_outboxes() {
  outboxes = shm::PerShard<shm::Segment>(rings.size());
  for (size_t shard = 0; shard < rings.size(); ++shard) rings[shard].outbox = &outboxes[shard];
}

}  // namespace agentgpu::core

// Keeps a client's rings the same on its own machine and on the leader: every slot has one position on both.
//
// Each side sends the new slots of the ring that is filled there, and the head of the other. A head is passed
// on, never made up, so the journal keeps a decision until the real client has read it.
#pragma once

#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cluster/peers/protocol.hpp"
#include "shm/atomics.hpp"
#include "shm/segment.hpp"
#include "shm/store_protocol.hpp"

namespace agentgpu::cluster {

// The client has written a tail that can't be.
class BadTail : public std::exception {};

// `Outgoing` and `Incoming` are the two rings of a segment. The memory may be a client's, so nothing in it is
// trusted.
template <auto Outgoing, auto Incoming>
class RingMirror {
 public:
  struct Start {
    uint32_t sent;      // The other side has the outgoing slots before this.
    uint32_t received;  // The incoming ring's tail.
    uint32_t told_head;
  };

  // A head that has moved is worth a frame of its own from this many slots.
  static constexpr uint32_t kHeadStep = 256;

  RingMirror(std::span<shm::Segment> segments, std::vector<Start> starts)
      : segments_(segments), shards_(std::move(starts)) {}

  // The body of a kRings, or nothing. If `is_thorough`, any head that has moved counts. Throws `BadTail`.
  std::string collect(bool is_thorough) {
    std::string body;
    for (uint32_t shard = 0; shard < shards_.size(); ++shard) {
      shm::Segment& segment = segments_[shard];
      Start& known = shards_[shard];
      auto& ring = segment.*Outgoing;
      // Each pairs with the release that stored it. In this order, the later ones are at least as new.
      const uint32_t closure = shm::load(segment.closure, std::memory_order_acquire);
      const uint32_t tail = shm::load(ring.tail, std::memory_order_acquire);
      const uint32_t head = shm::load((segment.*Incoming).head, std::memory_order_acquire);
      // A client that has just returned has yet to catch up with what the leader has.
      const uint32_t slots = known.sent - tail <= ring.slots.size() ? 0 : tail - known.sent;
      if (slots > ring.slots.size()) throw BadTail();
      if (slots == 0 && closure == 0 && head - known.told_head < (is_thorough ? 1 : kHeadStep)) continue;
      body += shm::as_body(RingProgress{shard, slots, known.told_head = head, closure});
      for (uint32_t i = 0; i < slots; ++i) body += shm::as_body(ring.at(known.sent++));
    }
    return body;
  }

  // Calls `on_slot(segment, position)` for each new one, before it is published. Returns a closure, or 0.
  template <typename OnSlot>
  uint32_t apply(std::string_view body, OnSlot on_slot) {
    uint32_t closure = 0;
    for (shm::Unpacker rest(body); !rest.is_empty();) {
      const auto progress = rest.take<RingProgress>();
      if (progress.shard >= shards_.size()) throw Broken("it sent the rings of an unknown shard");
      shm::Segment& segment = segments_[progress.shard];
      auto& ring = segment.*Incoming;
      constexpr size_t kSlotBytes = sizeof ring.slots[0];
      const std::string_view slots = rest.take(size_t{progress.slots} * kSlotBytes);
      if (rest.is_short() || progress.slots > ring.slots.size()) throw Broken("it sent slots that don't fit");
      uint32_t& tail = shards_[progress.shard].received;
      for (size_t at = 0; at < slots.size(); at += kSlotBytes, ++tail) {
        std::memcpy(static_cast<void*>(&ring.at(tail)), &slots[at], kSlotBytes);
        on_slot(segment, tail);
      }
      // As in `Rings::deliver`.
      shm::store((segment.*Outgoing).head, progress.head, std::memory_order_release);
      shm::store(ring.tail, tail, std::memory_order_release);
      if (progress.closure != 0) closure = progress.closure;
    }
    return closure;
  }

  // The slots that the other side takes to be unread.
  [[nodiscard]] uint32_t backlog_of(uint32_t shard) const {
    return shards_[shard].received - shards_[shard].told_head;
  }

 private:
  std::span<shm::Segment> segments_;
  std::vector<Start> shards_;
};

using ClientSideMirror = RingMirror<&shm::Segment::inputs, &shm::Segment::decisions>;
using LeaderSideMirror = RingMirror<&shm::Segment::decisions, &shm::Segment::inputs>;

}  // namespace agentgpu::cluster

#pragma once

#include <cstdint>
#include <vector>

#include "device/observe/change_log.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::core {

// A client's rings with one shard, as the host knows them.
//
// With a journal, its decisions pass three marks in turn: `logged` (in a block), `delivered_tail` (on disk
// and in its ring) and `read_head` (it has read them, and the journal may forget them).
struct Rings {
  uint32_t shard = 0;
  shm::Segment* segment = nullptr;  // Null while the client is away.
  shm::Segment* outbox = nullptr;   // Null without a journal.
  device::Progress logged{};
  uint32_t delivered_tail = 0;
  uint32_t read_head = 0;
  shm::SlotSet spent{};  // The inputs past `logged.input_head` that have been stepped.

  // For a new client.
  void start(shm::Segment& own);

  // Takes what a round has logged. `waiting` means something only if that has a span.
  void log(const device::Progress& progress, const shm::SlotSet& waiting);

  // Moves `read_head` on. The client's word for it is taken only where that could be true.
  void update_read_head();

  // These two need the engine to be away.
  [[nodiscard]] uint32_t decision_tail() const;
  // Whether it has read the decisions before a former tail. A client that lies misleads only its own
  // namespace.
  [[nodiscard]] bool has_read(uint32_t former_tail) const;

  // Lets the client see what is now on disk.
  void deliver(const device::Progress& progress);

  // For a client that has been away. All that is logged must be on disk.
  void reattach(shm::Segment& fresh);
};

struct Client {
  void name_rings(uint32_t handle);
  void make_outboxes();
  [[nodiscard]] uint32_t handle() const { return rings.front().logged.handle; }
  [[nodiscard]] bool is_away() const { return rings.front().segment == nullptr; }

  uint64_t id = 0;
  device::Space space = 0;
  std::vector<Rings> rings = {};  // By shard.
  shm::PerShard<shm::Segment> outboxes = {};
};

}  // namespace agentgpu::core

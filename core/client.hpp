// The host's record of a client: its rings with each shard, and how far the journal has come in them.
#pragma once

#include <cstdint>
#include <vector>

#include "device/observe/change_log.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::core {

// A client's rings with one shard.
//
// With a journal, a decision passes three positions in turn: `logged` (it is in a block), `delivered_tail`
// (it is on disk and in the client's ring) and `read_head` (the client has read it, so the journal may drop
// it).
struct Rings {
  uint32_t shard = 0;
  shm::Segment* segment = nullptr;  // Null while the client is away.
  shm::Segment* outbox = nullptr;   // Null without a journal.
  device::RingPositions logged{};
  uint32_t delivered_tail = 0;
  uint32_t read_head = 0;
  shm::SlotSet spent{};  // The inputs past `logged.input_head` that have been stepped.

  // For a new client.
  void start(shm::Segment& own);

  // Records the progress that a round has logged. `waiting` is valid only if `progress.span` is not 0.
  void log(const device::RingPositions& progress, const shm::SlotSet& waiting);

  // Takes the head that the client reports, if that is within the possible range.
  void update_read_head();

  // These two must not be called while the engine runs.
  [[nodiscard]] uint32_t decision_tail() const;
  // Whether the client has read up to an earlier tail. A client that lies harms only its own namespace.
  [[nodiscard]] bool has_read(uint32_t former_tail) const;

  // Copies the decisions that are now on disk from the outbox to the client's ring.
  void deliver(const device::RingPositions& progress);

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

// The private memory through which the scheduler tells the journal what it changed, a page for each round.
// Sessions go whole, so that the journal needs neither programs nor earlier records to understand one.
#pragma once

#include <array>
#include <cstdint>

#include "device/queues/lease.hpp"
#include "device/rules/bytecode.hpp"
#include "device/sessions/session.hpp"
#include "shm/segment.hpp"

namespace agentgpu::device {

inline constexpr uint32_t kPlaceBits = 26;
static_assert(limits::kSessions == 1 << kPlaceBits);

// A session as a round left it. Its vars and settings follow as declared, then its other words in use, the
// key's text, and padding.
struct alignas(16) Image {
  Session session;
  int64_t seq;
  uint32_t owner_tag;
  uint32_t place;  // `pool << kPlaceBits | slot`, with the shards' slots counted in turn.
  uint16_t next_copy;
  uint8_t words;
  uint8_t key_bytes;
  bool with_key;  // Only if the session is new, or swept.

  [[nodiscard]] constexpr uint32_t units() const { return units_for(words, key_bytes); }
  static constexpr uint32_t units_for(uint32_t words, uint32_t key_bytes) {
    return 7 + (8 * words + key_bytes + 15) / 16;
  }
};
struct alignas(16) ImageUnit {
  std::array<int64_t, 2> words;
};
static_assert(sizeof(Image) == Image::units_for(0, 0) * sizeof(ImageUnit));

struct Erasure {
  shm::Key key;
  Space space;
};

// What a step did, for people. Recovery has no need of it.
struct alignas(16) Note {
  shm::Key key;
  uint64_t run;  // 0 without a session.
  shm::StepFacts facts;
  uint32_t to_state;
  uint32_t issued_call;
  Space space;
  shm::Status status;
  uint8_t rule_count;  // The first rule, and each automatic move.
  uint8_t field_count;
  std::array<uint16_t, bytecode::kTrailRules> rules;
  std::array<int64_t, limits::kFields> fields;
};

// How far a client's rings have come. Its decisions are in its outbox.
struct RingPositions {
  uint32_t handle;
  uint32_t input_head;
  uint32_t decision_tail;
  Queue queue;
  uint16_t capacity;
  uint32_t span;  // The slots from `input_head` on that have been stepped, but for those that wait.
  bool is_transient = false;
};

struct ChangeLogPage {
  // Each of a round's sources of change has at most kStepsMax: steps, the waiting events that they bring
  // out, owed notices, hand-outs (which may each end two leases and grant one), housekeeping and the sweep.
  static constexpr uint32_t kImagesMax = 6 * kStepsMax;
  static constexpr uint32_t kNotesMax = 2 * kStepsMax;
  static constexpr uint32_t kErasuresMax = 2 * kStepsMax;
  static constexpr uint32_t kLeasesMax = 7 * kStepsMax;

  struct Summary {
    int64_t now_ns;
    uint64_t last_run;
    uint32_t live_sessions;
    uint32_t live_leases;
    uint32_t notes;
    uint32_t erasures;
    uint32_t leases;
    uint32_t progress;
    uint32_t image_units;
    uint32_t swept;        // How many of the images and leases are the sweep's.
    uint32_t ended_sweep;  // Its number, if it ended in this round.
  };

  Summary summary;
  std::array<RingPositions, limits::kClients> progress;
  std::array<shm::SlotSet, limits::kClients> waiting;  // Beside each progress that has a span.
  std::array<Note, kNotesMax> notes;                   // A session's are in order.
  std::array<Erasure, kErasuresMax> erasures;          // They precede the images: a key may be opened again.
  std::array<Lease, kLeasesMax> leases;                // In order. One that has ended has no run.
  std::array<ImageUnit, size_t{kImagesMax} * Image::units_for(kSessionWordsMax, limits::kKeyBytes)> images;
};

struct ChangeLog {
  static constexpr uint32_t kPages = 4;

  alignas(shm::kApart) uint32_t filled;
  alignas(shm::kApart) uint32_t drained;
  uint32_t commits;
  // A sweep logs every session and lease once, so that the journal can drop all that came before it. The
  // high half numbers the sweep that the host wants; the low half is how much of it the host will take.
  uint64_t sweep_request;
  alignas(shm::kApart) std::array<ChangeLogPage, kPages> pages;
};

struct Change {
  Ref ref;
  bool with_key;
};

// The scheduler's side of the log.
struct ChangeLogState {
  ChangeLogPage::Summary page;
  uint32_t changes;
  uint32_t filled;
  uint32_t drained;
  uint32_t commits;
  uint64_t sweep_request;
  uint32_t sweep;
  uint32_t swept;
  uint32_t sweep_pool;  // kPools for the leases, and beyond that the sweep is over.
  uint32_t sweep_slot;
};

}  // namespace agentgpu::device

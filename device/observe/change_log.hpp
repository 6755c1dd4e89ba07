// The private memory through which the scheduler tells the journal what it changed, a page for each round.
// A usual step goes as a `Change`. After anything else that alters a session, that goes whole, as an `Image`.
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
struct alignas(16) LogUnit {
  std::array<int64_t, 2> words;
};
static_assert(sizeof(Image) == Image::units_for(0, 0) * sizeof(LogUnit));

struct Erasure {
  shm::Key key;
  Space space;
};

// The ranks of a step's first rules, and then zeros.
struct RuleRanks {
  static constexpr uint32_t kPerWord = 4;

  uint64_t first;
  uint64_t second;

  [[nodiscard]] constexpr uint16_t at(uint32_t i) const {
    return static_cast<uint16_t>((i < kPerWord ? first : second) >> 16 * (i % kPerWord));
  }
};
static_assert(bytecode::kTrailRules == 2 * RuleRanks::kPerWord);

// What many steps have in common. The journal stores it once for all of them.
struct ChangeShape {
  RuleRanks ranks;
  uint64_t low_vars;  // A bit for each of the record's vars, set if it has changed.
  uint32_t high_vars;
  uint32_t from_state;
  uint32_t to_state;
  shm::Name name;
  uint16_t flags;
  shm::Cause cause;
  shm::Reason reason;
  bool enters;
  bool answers;
  bool has_seq;
  uint8_t rule_count;
  uint8_t field_count;
  uint8_t word_count;  // Those in use after the vars.

  [[nodiscard]] constexpr bool has_changed(uint32_t word) const {
    return ((word < 64 ? low_vars : high_vars) >> word % 64 & 1) != 0;
  }
};
static_assert(limits::kVars <= 64 + 32);

// An event or a timer that ran rules, and what that changed. Its values follow: the event's fields, the vars
// that have changed, and the session's other words in use.
struct alignas(16) Change {
  ChangeShape shape;
  uint64_t run;
  int64_t timeout_ns;
  int64_t seq;
  uint32_t follows;  // The session's `history` before the step.
  uint32_t call;
  uint16_t count;
  uint16_t pending;
  uint16_t index;
  uint16_t value_count;

  [[nodiscard]] constexpr uint32_t units() const { return units_for(value_count); }
  static constexpr uint32_t units_for(uint32_t values) { return 6 + (values + 1) / 2; }
};
static_assert(sizeof(Change) == Change::units_for(0) * sizeof(LogUnit));

// What any other step did, for people. Recovery has no need of it.
struct alignas(16) Note {
  shm::Key key;
  uint64_t run;  // 0 without a session.
  shm::StepFacts facts;
  uint32_t to_state;
  uint32_t issued_call;
  uint32_t change_units_before;
  Space space;
  shm::Status status;
  uint8_t rule_count;  // The first rule, and each automatic move.
  uint8_t field_count;
  RuleRanks ranks;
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
  static constexpr uint32_t kUsualImagesMax = 6 * kStepsMax;
  // A claim that steps or is served may change itself and all its amounts. Their events never wait.
  static constexpr uint32_t kSharingImagesMax = (kStepsMax + kSerialWorkMax) * (1 + limits::kNeeds);
  static constexpr uint32_t kImagesMax = kUsualImagesMax + kSharingImagesMax;
  static constexpr uint32_t kNotesMax = 2 * kStepsMax;
  static constexpr uint32_t kErasuresMax = 2 * kStepsMax;
  static constexpr uint32_t kLeasesMax = 7 * kStepsMax;

  struct Summary {
    int64_t now_ns;
    uint64_t last_run;
    uint32_t live_sessions;
    uint32_t live_leases;
    uint32_t notes;
    uint32_t change_units;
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
  std::array<LogUnit, size_t{kNotesMax} * Change::units_for(limits::kFields + kSessionWordsMax)> changes;
  std::array<LogUnit, size_t{kUsualImagesMax} * Image::units_for(kSessionWordsMax, limits::kKeyBytes) +
                          size_t{kSharingImagesMax} * Image::units_for(kSharingWordsMax, 0)>
      images;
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

struct ImageRequest {
  Ref ref;
  bool with_key;
};

// The scheduler's side of the log.
struct ChangeLogState {
  ChangeLogPage::Summary page;
  uint32_t images;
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

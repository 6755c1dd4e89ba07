// Everything that one team works on. `Engine` owns the memory; a team gets this plain handle to it.
#pragma once

#include <array>
#include <cstdint>

#include "device/cohorts/waiting_state.hpp"
#include "device/cuda/clock.hpp"
#include "device/cuda/tuning.hpp"
#include "device/marks.hpp"
#include "device/observe/change_log.hpp"
#include "device/observe/query.hpp"
#include "device/queues/lease.hpp"
#include "device/rules/frame.hpp"
#include "device/rules/tables.hpp"
#include "device/sessions/location_hint.hpp"
#include "device/sessions/session.hpp"
#include "shm/segment.hpp"
#include "shm/sharding.hpp"
#include "shm/status.hpp"

namespace agentgpu::device {

// One cache line of the session index. An entry is a byte of the key's hash and a ref; both 0 if free.
struct alignas(64) Bucket {
  static constexpr uint32_t kEntries = 12;
  static constexpr uint32_t kSessions = 6;  // On average in a full table; then 1 in 400 overflows.

  std::array<uint8_t, kEntries> tags;
  uint32_t overflows;  // Entries that passed this bucket. With it, erasing needs no tombstones.
  std::array<uint32_t, kEntries> inverted_refs;
};
static_assert(sizeof(Bucket) == 64);

struct Pool {
  char* records;
  uint32_t* free_slots;
};

// A key's text is a chain of these, numbered from 1. They are allocated as if from one more pool.
struct alignas(16) KeyPiece {
  static constexpr uint32_t kBytes = 12;
  static constexpr uint32_t kPerKeyMax = (limits::kKeyBytes + kBytes - 1) / kBytes;
  static constexpr uint32_t kLast = 0xFFFF'FF00;

  std::array<char, kBytes> text;
  uint32_t next;  // Or kLast plus the bytes that this one holds.
};
inline constexpr uint32_t kKeyPool = kPools;
static_assert(uint64_t{limits::kSessions} * KeyPiece::kPerKeyMax < KeyPiece::kLast);

inline constexpr uint32_t kTimerFanOutBits = 5;
inline constexpr uint32_t kTimerFanOut = 1 << kTimerFanOutBits;
inline constexpr uint32_t kTimerLevelsMax = 7;  // Enough for every 32-bit ref.
inline constexpr uint32_t kTimerFrontierMax = kStepsMax / 16;

// A handle is `generation * limits::kClients + port`, so a departed owner matches no later client.
struct Attachment {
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

// What a namespace has of the things that it has a quota on.
struct Usage {
  uint32_t sessions;
  uint32_t leases;
};

// The team's own side of `shm::Census`.
struct CensusCounts {
  std::array<shm::Census::Version, limits::kVersions> versions;
  std::array<uint32_t, limits::kQueues + 1> waiting;
  std::array<uint32_t, limits::kClients> leases;  // By their worker's port.
  uint32_t returned_leases;                       // Their workers have gone.
};

// The part of a round that comes from one port.
struct Window {
  uint16_t port;
  Space space;
  uint32_t wanted_slots;
  uint32_t first;  // Steps [first, copied_end) are copies of its slots,
  uint32_t copied_end;
  uint32_t end;  // and those before `end` run. The rest stay in the ring.
};
inline constexpr uint16_t kTimerWindow = limits::kClients;
inline constexpr uint16_t kFirstWaitingWindow = kTimerWindow + 1;  // By port, for events that have waited.

// One input or timer on its way through a round.
struct alignas(64) Step {
  enum class Kind : uint8_t {
    kSkip,
    kOpen,
    kEvent,
    kResume,
    kClose,
    kInspect,
    kServe,
    kList,
    kWatch,
    kMalformed,
    kTimer,
    kRelease  // Only brings out its session's waiting event.
  };
  // What one lane must see to after the wave.
  enum FollowUp : uint8_t { kRelist = 1, kSerial = 2 };
  static constexpr uint16_t kNone = 0xFFFF;

  // At `ref`, unless that is kNoRef. Until the step is resolved, the two are a guess, and this may be null.
  Session* record;
  const shm::InputSlot* input;  // All of its slots.
  Port* sender;
  const EventEntry* event;
  uint64_t hash;
  Ref ref;
  uint32_t state;  // Its session's, before the step.
  uint16_t window;
  uint16_t successor;  // The round's next step for the same session.
  Kind kind;
  Space space;
  bool is_first;  // For its session, in this round.
  uint8_t follow_ups;
  Route route;
  shm::Name subject;  // The name at fault in a refusal, or which timer has fired.
  Outcome outcome;
  shm::Status status;
  shm::Reason reason;
  bool is_plain;  // For `FastPath`.

  [[nodiscard]] AGENTGPU_LANE Session& session() const { return *record; }
};
static_assert(sizeof(Step) == 64);

// Some slots of a port's ring, from `position` on, and where the lists below have them.
struct SlotRange {
  uint32_t position;
  uint16_t first;
  uint16_t count;
};

// What `SessionPrefetcher` has seen of the next round.
struct Lookahead {
  std::array<SlotRange, limits::kClients> by_port;
  std::array<uint64_t, kStepsMax> hashes;
  std::array<Hint, kStepsMax> hints;
  uint32_t count;
  uint32_t taken;  // Hints that this round has had from the last.
};

// What `InputPrefetcher` has copied of it.
struct EarlyCopies {
  struct Dated {
    uint64_t round;
    SlotRange range;
  };
  std::array<shm::InputSlot, kStepsMax> slots;
  std::array<const shm::InputSlot*, kStepsMax> sources;
  std::array<Dated, limits::kClients> by_port;
};

// What `IdlePorts` needs of a port at rest.
struct IdlePort {
  const uint32_t* tail;  // Of its input ring. Null if it is not at rest.
  uint32_t head;
};

inline constexpr uint32_t kMatchesMax = 128;

// Used within a round, or from one to the next.
struct Scratch {
  std::array<shm::InputSlot, kStepsMax> slots;
  std::array<Step, kFirstReleasedStep + kStepsMax> steps;
  alignas(64) std::array<int64_t, size_t{bytecode::kTrailEnd} * kStepsMax> frames;
  std::array<Window, kFirstWaitingWindow + limits::kClients> windows;
  std::array<std::array<uint16_t, kStepsMax>, 2> waves;
  std::array<uint16_t, kStepsMax> opens;
  std::array<uint16_t, kStepsMax> cohorts;
  std::array<Ref, kStepsMax> list_updates;
  std::array<uint16_t, kStepsMax> serial_steps;
  std::array<uint16_t, limits::kClients> takers;
  std::array<uint16_t, limits::kClients> pending_ports;
  std::array<uint32_t, limits::kClients> overflows;  // By port: 1 if its ring's last slot is in use.
  std::array<uint16_t, kMatchesMax> matches;
  std::array<Change, ChangeLogPage::kImagesMax> changes;
  std::array<std::array<uint32_t, kTimerFrontierMax>, kTimerLevelsMax> frontier;
  std::array<IdlePort, limits::kClients> idle_ports;  // By turn.
  std::array<uint16_t, limits::kClients> active_ports;
  Lookahead ahead;
  EarlyCopies copies;
};

// The scheduler's variables. Small enough for a GPU to keep in shared memory while it runs.
struct State {
  int64_t now_ns;
  int64_t host_ns;
  int64_t quiet_since_ns;
  int64_t reported_ns;
  int64_t census_ns;
  int64_t next_expiry_ns;
  uint64_t last_run;
  uint64_t round;
  uint64_t copied_round;  // The one that made the early copies.
  FollowingClock clock;
  std::array<uint64_t, shm::kCounterCount> totals;

  uint32_t sessions;
  uint32_t attachments_version;
  // Above the turn is the window that asked for it, so that the lowest wins.
  static constexpr uint32_t kTurnMask = 0xFFFF;
  uint32_t first_turn;
  uint32_t parkings;
  uint32_t lister_count;
  uint32_t watcher_count;
  uint32_t listing_turn;
  uint32_t crowded_rounds;  // In a row, before this one.
  bool is_crowded;
  bool is_watched;
  bool has_orphans;
  uint8_t orders;

  // Of the current round.
  uint32_t timer_count;
  uint32_t open_count;
  uint32_t granted_opens;
  uint32_t list_update_count;
  uint32_t serial_step_count;
  uint32_t pending_port_count;
  uint32_t lister;
  uint32_t timer_work;
  uint32_t is_chained;
  uint32_t step_count;
  uint32_t made_progress;
  std::array<uint32_t, kTimerLevelsMax> frontier_count;

  std::array<int32_t, kPools + 1> free_count;
  std::array<uint32_t, kPools + 1> used_count;

  uint32_t leases;
  uint32_t used_leases;
  uint32_t free_lease;
  uint32_t checked_lease;
  uint32_t unchecked_leases;
  uint64_t tidied_after;
  ChangeLogState log;
  CohortState cohorts;
};

// Host memory, through which the host and a running team talk.
struct Control {
  enum Order : uint32_t { kStop = 1, kPark = 2 };

  alignas(shm::kApart) uint32_t orders;
  int64_t host_ns;                           // For `FollowingClock`.
  alignas(shm::kApart) int64_t next_due_ns;  // Written as the team leaves.
  int64_t heartbeat_ns;
  // By port: its decision ring's tail, or one more if it was dropped. So the host finds those that have news
  // without touching every client's memory.
  alignas(shm::kApart) std::array<uint32_t, limits::kClients> news;
};

// Takes the next place in an array that lanes fill side by side.
template <typename Team, typename T, size_t Size>
AGENTGPU_LANE T& next_in(std::array<T, Size>& items, uint32_t& count) {
  const uint32_t i = Team::add(count, 1U);
  AGENTGPU_ASSERT(i < Size);
  return items[i];
}

// The heads of circular lists. Of sessions: one of undelivered notices for each port, then these.
inline constexpr uint32_t kFinalsList = limits::kClients;       // Oldest first.
inline constexpr uint32_t kOrphansList = limits::kClients + 1;  // Notices whose owner has gone.
inline constexpr uint32_t kWaitingLists = kOrphansList + 1;     // By queue.
// Of leases.
inline constexpr uint32_t kReturnedLists = kWaitingLists + limits::kQueues + 1;  // By queue.
inline constexpr uint32_t kHeldLists = kReturnedLists + limits::kQueues + 1;     // By port.
inline constexpr uint32_t kLists = kHeldLists + limits::kClients;
inline constexpr Ref kFirstListRef = 0xFFFF'0000;

struct Shard {
  TablesView tables;
  HotBytes hot_bytes;
  uint32_t version_count;
  uint32_t space_count;

  Bucket* buckets;
  Pool* pools;
  Links* lists;
  std::array<uint64_t*, kTimerLevelsMax> timer_levels;  // Leaves first.
  uint32_t timer_level_count;
  uint32_t bucket_count;
  uint32_t slot_bits;
  uint32_t sessions_max;
  shm::Key hash_seed;  // Secret, so that nobody can pick keys that share a bucket.

  Usage* usage;   // By namespace.
  Lease* leases;  // Numbered from 1.
  uint32_t* lease_buckets;
  uint32_t leases_max;
  uint32_t step_work_max;  // Over all namespaces.

  Attachment* attachments;
  uint16_t* polled;  // The attached ports.
  Port* ports;
  uint32_t polled_count;
  uint32_t attachments_version;

  State* state;
  Scratch* scratch;
  CensusCounts* census_counts;
  QueryTable* queries;
  shm::RouteCounters* route_counters;

  Control* control;
  shm::Counters* counters;
  ChangeLog* log;         // Null without a journal.
  CohortTables* cohorts;  // Null if the policy has no deadline.

  shm::Policy policy;
  Tuning tuning;
  int64_t retention_ns;
  int64_t park_after_ns;
  int64_t virtual_now_ns;   // Negative on the real clock.
  int64_t clock_offset_ns;  // From the host's clock to the sessions', which goes on across restarts.
  bool is_draining;

  uint32_t number;
  uint32_t shards;
  uint64_t* capacity_words;  // By port; see `WorkerCapacity`. Null with one shard.
};

constexpr bool lets_events_wait(const Shard& shard) { return shard.policy.kind != shm::Policy::Kind::kEager; }

// No time passes in a round on the virtual clock.
AGENTGPU_LANE int64_t margin_ns(const Shard& shard) {
  return shard.virtual_now_ns >= 0 ? 0 : shard.state->cohorts.margin_ns;
}

AGENTGPU_LANE Session& session_at(const Shard& shard, Ref ref) {
  const uint32_t pool = ref >> shard.slot_bits;
  const size_t slot = ref - (pool << shard.slot_bits);
  AGENTGPU_ASSERT(pool < kPools && shard.pools[pool].records != nullptr);
  return *reinterpret_cast<Session*>(shard.pools[pool].records + slot * record_bytes(pool));
}

AGENTGPU_LANE QueuePlace& queue_place_at(const Shard& shard, Ref ref) {
  const size_t words = size_t{2} * (ref >> shard.slot_bits);
  return *reinterpret_cast<QueuePlace*>(session_at(shard, ref).words() + words - kQueueWords);
}

AGENTGPU_LANE bool is_served(const Shard& shard, uint32_t handle) {
  return handle != 0 && shard.ports[port_of(handle)].handle == handle;
}

// A timeout from delivery starts at entry like any other, which spares the common step a test. It means
// nothing while the call waits for someone to hold it, and a delivery or the last answer starts it anew.
AGENTGPU_LANE bool is_timeout_void(const Shard& shard, const Session& session, const StateEntry& state) {
  return state.times_delivery && session.pending > 0 &&
         !(session.is(Session::kDelivered) && is_served(shard, session.owner));
}

}  // namespace agentgpu::device

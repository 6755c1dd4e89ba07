// The memory of a policy with a deadline: the events that wait for a cohort, and how all events fared.
#pragma once

#include <array>
#include <cstdint>

#include "device/sessions/session.hpp"
#include "shm/policy.hpp"
#include "shm/slot_set.hpp"

namespace agentgpu::device {

struct Waiter {
  int64_t submitted_ns;
  Ref ref;
  Route route;
  uint16_t weight;  // 0 unless its namespace has long rules.
};

// One client's waiting events, each in the place that it has in the ring. The ring's head stays at the
// oldest. So they are in order of their deadlines, a client can use up only its own room, and after a crash
// it still has them to send again.
struct WaitingRing {
  uint64_t urgency;  // Of the oldest.
  shm::SlotSet waiting;
  std::array<Waiter, limits::kInputSlots> waiters;
  alignas(64)
      std::array<shm::InputSlot, limits::kInputSlots + shm::kInputSlotsMax> slots;  // No input wraps here.
};

// `port * limits::kInputSlots + place`.
using WaitingSlot = uint32_t;
constexpr WaitingSlot waiting_slot_at(uint32_t port, uint32_t position) {
  return port * limits::kInputSlots + position % limits::kInputSlots;
}

// What all waiting rings share.
struct CohortTables {
  // A route that fills up is released before any more is admitted.
  static constexpr uint32_t kGatheredMax = limits::kCohort + kStepsMax;

  std::array<uint32_t, limits::kRoutes> waiting;
  std::array<Route, kStepsMax> full_routes;

  // Of the release in progress.
  std::array<WaitingSlot, kGatheredMax> gathered;
  std::array<uint16_t, kGatheredMax> ages;
  std::array<WaitingSlot, limits::kCohort> released;

  // Of the current wave.
  std::array<uint16_t, limits::kRoutes> cohort_sizes;
  std::array<int64_t, kStepsMax> submitted_ns;  // By step.
};
static_assert(kStepsMax <= limits::kCohort, "a round's fallbacks fit `released`");

// So little costs few cohorts, and lets most decisions also reach their clients by the deadline.
constexpr int64_t least_margin_ns(const shm::Policy& policy) { return policy.deadline_ns / 256; }

struct CohortState {
  uint64_t urgency;  // Of the oldest event of all.
  int64_t margin_ns;
  int64_t overran_ns;  // When the margin last fell short.
  int64_t released_ns;
  uint32_t weight;  // Of all that wait.
  uint32_t full_count;
  uint32_t gathered_count;
  uint32_t oldest_route;
  // A cohort larger than the team's rounds takes several in a row.
  uint32_t released_count;
  uint32_t started_count;
  uint32_t cohort_size;  // 0 unless this round steps a released cohort.
  uint32_t is_cohort_counted;
  uint32_t has_lost_ring;
  shm::Ledger::Entries ledger;
  uint32_t ledger_version;
};

}  // namespace agentgpu::device

// The scheduler's variables. They are small enough for a GPU to keep in shared memory while it runs.
#pragma once

#include <array>
#include <cstdint>

#include "device/cohorts/waiting_state.hpp"
#include "device/cuda/clock.hpp"
#include "device/observe/change_log.hpp"
#include "device/sessions/layout.hpp"
#include "device/sharing/links.hpp"
#include "shm/spin_policy.hpp"
#include "shm/status.hpp"

namespace agentgpu::device {

struct State {
  int64_t now_ns;
  int64_t host_ns;
  int64_t quiet_since_ns;
  int64_t reported_ns;
  int64_t census_ns;
  int64_t next_expiry_ns;
  uint64_t last_run;
  uint64_t round;
  FollowingClock clock;
  shm::SpinPolicy spin;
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
  uint32_t orphanings;          // How often a session may have become an orphan.
  uint32_t nearly_full_rounds;  // In a row, before this one.
  bool is_nearly_full;
  bool is_watched;
  bool has_orphaned_notices;
  bool is_counting_orphans;
  bool is_quiet;  // As in `Control`.
  uint8_t commands;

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
  uint32_t made_progress;
  std::array<uint32_t, kTimerLevelsMax> frontier_count;

  std::array<int32_t, kAllPools> free_count;
  std::array<uint32_t, kAllPools> used_count;

  uint32_t leases;
  uint32_t used_leases;
  uint32_t free_lease;
  uint32_t checked_lease;
  uint32_t unchecked_leases;
  uint64_t tidied_after;
  SharingState sharing;
  ChangeLogState log;
  CohortState cohorts;
};

}  // namespace agentgpu::device

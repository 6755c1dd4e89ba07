// What one lane does around the phases of a round: it resets the counts, keeps time, and reports to the host.
#pragma once

#include "device/cohorts/release.hpp"
#include "device/observe/queries.hpp"
#include "device/sessions/session_lists.hpp"
#include "device/sessions/timer_tree.hpp"
#include "device/sharing/sharing.hpp"

namespace agentgpu::device {

template <typename Team>
class Housekeeping {
 public:
  AGENTGPU_LANE explicit Housekeeping(const Shard& shard) : shard_(shard), state_(*shard.state) {}

  AGENTGPU_LANE void begin_round() const {
    ++state_.round;
    state_.made_progress = state_.timer_count = state_.timer_work = state_.is_chained = 0;
    state_.pending_port_count = 0;
    state_.first_turn |= ~State::kTurnMask;
    state_.nearly_full_rounds = state_.is_nearly_full ? state_.nearly_full_rounds + 1 : 0;
    state_.is_nearly_full = false;
  }

  // The clock is read after the poll, so that no timer starts before the input that set it was sent.
  AGENTGPU_LANE void keep_time() const {
    const bool is_virtual = shard_.virtual_now_ns >= 0;
    const int64_t host_ns = is_virtual ? shard_.virtual_now_ns : Team::now_ns(state_.clock, state_.host_ns);
    state_.now_ns = host_ns + shard_.clock_offset_ns;
    const SessionLists<Team> lists(shard_);
    if (state_.has_orphaned_notices) {
      lists.drop_orphans(kSerialWorkMax);
      state_.made_progress = 1;
    }
    if (state_.next_expiry_ns <= state_.now_ns) {
      state_.totals[shm::kExpired] += lists.forget_finals(kSerialWorkMax, state_.now_ns);
    }
    // All earlier inputs have counted by now, and this round's timers include the wakes.
    if (state_.sharing.has_work) Sharing<Team>(shard_).serve(kSerialWorkMax);
  }

  AGENTGPU_LANE void end_round() const {
    AGENTGPU_ASSERT(state_.list_update_count == 0 && state_.serial_step_count == 0);
    AGENTGPU_ASSERT(state_.open_count == 0 && state_.log.images == 0);
    AGENTGPU_ASSERT(state_.sessions <= shard_.sessions_max && state_.leases <= shard_.leases_max);
    if (state_.made_progress != 0) {
      ++state_.totals[shm::kRounds];
      state_.quiet_since_ns = state_.now_ns;
    }
    state_.is_watched = state_.watcher_count > 0 && Queries<Team>(shard_).resume_watches();
    const bool was_quiet = state_.is_quiet;
    state_.is_quiet = has_spun_enough() && next_due_ns() - shard_.doze_ns > state_.now_ns;
    const bool has_news = shard_.shards > 1 && state_.is_quiet != was_quiet;
    if (has_news || state_.now_ns - state_.reported_ns >= kReportPeriodNs) report();
  }

  [[nodiscard]] AGENTGPU_LANE int64_t next_due_ns() const {
    if (state_.sharing.has_work) return state_.now_ns;
    const int64_t due_ns = arithmetic::min(TimerTree<Team>(shard_).earliest_ns(), state_.next_expiry_ns);
    return arithmetic::min(due_ns, Release<Team>::next_ns(shard_));
  }

  AGENTGPU_LANE void report_leaving() const {
    report();
    state_.is_quiet = false;  // The next launch says so anew.
    // The host reads it only after the team has left.
    const int64_t due_ns = next_due_ns();
    Team::poke(shard_.control->next_due_ns,
               due_ns == kNever ? kNever : arithmetic::subtract(due_ns, shard_.clock_offset_ns));
  }

 private:
  static constexpr int64_t kReportPeriodNs = 250'000;
  // Beyond this, the overlap of steps with a commit is not worth the polling.
  static constexpr int64_t kCommitPatienceNs = 500'000;

  // Only inputs and decisions put off parking. Housekeeping does not.
  [[nodiscard]] AGENTGPU_LANE bool has_spun_enough() const {
    const int64_t quiet_ns = state_.now_ns - state_.quiet_since_ns;
    if (shard_.park_after_ns != kAdaptive)
      return state_.made_progress == 0 && quiet_ns >= shard_.park_after_ns;
    const bool awaits_commit = (state_.commands & Control::kAwaitCommit) != 0 && quiet_ns < kCommitPatienceNs;
    if (state_.made_progress == 0 && !awaits_commit) {
      state_.spin.note_idle(state_.now_ns, shard_.spin_window_ns);
    } else if (state_.pending_port_count > 0) {
      state_.spin.note_arrival();
    } else {
      state_.spin.note_busy();
    }
    return state_.spin.should_sleep();
  }

  AGENTGPU_LANE void report() const {
    const int64_t due_ns = arithmetic::min(TimerTree<Team>(shard_).earliest_ns(), state_.now_ns);
    state_.totals[shm::kTimerLagNs] = static_cast<uint64_t>(state_.now_ns - due_ns);
    state_.reported_ns = state_.now_ns;
    state_.totals[shm::kSessions] = state_.sessions;
    state_.totals[shm::kLastRoundNs] = static_cast<uint64_t>(state_.now_ns - shard_.clock_offset_ns);
    Team::poke(shard_.control->heartbeat_ns, state_.now_ns);
    for (uint32_t i = 0; i < shm::kCounterCount; ++i)
      Team::poke(shard_.counters->totals[i], state_.totals[i]);
    if (shard_.cohorts != nullptr) Ledger<Team>(shard_).report();
    Team::poke(shard_.control->is_quiet,
               uint32_t{state_.is_quiet});  // After the rounds, which `Parking` notes.
  }

  const Shard& shard_;
  State& state_;
};

}  // namespace agentgpu::device

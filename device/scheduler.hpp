// The body of the persistent kernel, and of the CPU engine's thread: rounds until told to stop or idle.
#pragma once

#include "device/cohorts/release.hpp"
#include "device/observe/listing.hpp"
#include "device/round/admission.hpp"
#include "device/round/wave.hpp"

namespace agentgpu::device {

template <typename Team>
class Scheduler {
 public:
  AGENTGPU_LANE Scheduler(Team& team, const Shard& shard)
      : team_(team), shard_(shard), state_(*shard.state), scratch_(*shard.scratch) {}

  // One lane calls `after_round(host_ns, made_progress)`.
  template <typename AfterRound>
  AGENTGPU_LANE void serve(AfterRound after_round) {
    arrive();
    bool is_parking = false;
    for (Outlook outlook = team_.agree([&] { return this->outlook(); });;) {
      round(outlook);
      team_.one([&] { end_round(after_round); });
      outlook = team_.agree([&] { return this->outlook(); });
      const Mood mood = outlook.mood;
      const bool leaves = mood == Mood::kStopping || (is_parking && mood == Mood::kIdle);
      if (leaves || outlook.is_census_due) Census<Team>(shard_).publish(team_);
      if (leaves) break;
      if (is_parking) cancel_parking();
      is_parking = mood == Mood::kIdle;
      if (is_parking) announce_parking();
    }
    team_.one([&] { leave(); });
  }

 private:
  enum class Mood : uint8_t { kBusy, kIdle, kStopping };
  // All that the lanes must agree on between two rounds, so that it takes one barrier.
  struct Outlook {
    Mood mood;
    bool has_listers;
    bool is_watched;
    bool is_census_due;
  };

  struct Agenda {
    uint32_t released;
    uint32_t windows;
    uint32_t timers;
  };

  static constexpr int64_t kReportPeriodNs = 250'000;
  static constexpr uint32_t kSerialWorkMax = 64;  // For one lane in one round, so that inputs hardly wait.

  AGENTGPU_LANE void round(Outlook outlook) {
    Admission<Team> admission(team_, shard_);
    const ChangeLogWriter<Team> log_writer(shard_);
    team_.one([&] {
      ++state_.round;
      state_.made_progress = state_.timer_count = state_.timer_work = state_.is_chained = 0;
      state_.pending_port_count = 0;
      state_.first_turn |= ~State::kTurnMask;
      state_.crowded_rounds = state_.is_crowded ? state_.crowded_rounds + 1 : 0;
      state_.is_crowded = false;
    });
    const auto demand = admission.poll();
    const uint32_t busy_ports = demand.windows;
    if (!log_writer.open_page(team_)) return;
    team_.one([&] {
      keep_time();
      if (busy_ports == 0 && state_.leases > 0) Queues<Team>(shard_).tidy_returned();
    });
    // A round either releases waiting events, or admits timers and inputs.
    const uint32_t released = lets_events_wait(shard_) ? Release<Team>(team_, shard_).start(busy_ports) : 0;
    const uint32_t windows = released > 0 ? 0 : busy_ports;
    const uint32_t timers = released > 0 ? 0 : admit_timers(admission);
    if (released + windows + timers > 0 || outlook.has_listers) {
      const bool is_short = demand.is_small && released + timers == 0 && !outlook.has_listers;
      if (team_.narrow(is_short && shard_.tuning.short_rounds))
        work(admission, {released, windows, timers}, outlook);
      team_.widen();
    }
    log_writer.close_page(team_);
  }

  AGENTGPU_LANE void work(Admission<Team>& admission, Agenda agenda, Outlook outlook) {
    const auto [released, windows, timers] = agenda;
    if (released + windows + timers > 0) {
      run_waves(released > 0 ? released : admit(admission, windows, timers),
                outlook.is_watched || shard_.log != nullptr);
      admission.commit(windows);
      if (lets_events_wait(shard_)) WaitingEvents<Team>(shard_).settle(team_);
    }
    if (outlook.has_listers) Listing<Team>(team_, shard_).advance();
    if constexpr (!TakesStrips<Team>) InputPrefetcher<Team>(shard_).copy(team_);
    Publisher<Team>(shard_).commit(team_);
  }

  // The clock is read after the poll, so that no timer starts before the input that set it was sent.
  AGENTGPU_LANE void keep_time() {
    const bool is_virtual = shard_.virtual_now_ns >= 0;
    const int64_t host_ns = is_virtual ? shard_.virtual_now_ns : Team::now_ns(state_.clock, state_.host_ns);
    state_.now_ns = host_ns + shard_.clock_offset_ns;
    const SessionLists<Team> lists(shard_);
    if (state_.has_orphans) {
      lists.drop_orphans(kSerialWorkMax);
      state_.made_progress = 1;
    }
    if (state_.next_expiry_ns <= state_.now_ns) {
      state_.totals[shm::kExpired] += lists.forget_finals(kSerialWorkMax, state_.now_ns);
    }
  }

  AGENTGPU_LANE uint32_t admit_timers(Admission<Team>& admission) {
    const TimerTree<Team> tree(shard_);
    if (team_.agree([&] { return tree.earliest_ns() > state_.now_ns; })) return 0;
    mark<Mark::kTimers>();
    tree.collect(team_, [&](const Session& session) { return admission.admit_timer(session); });
    return team_.agree([&] { return arithmetic::min(state_.timer_count, Admission<Team>::kTimersMax); });
  }

  // Returns the size of the first wave.
  AGENTGPU_LANE uint32_t admit(Admission<Team>& admission, uint32_t windows, uint32_t timers) {
    const uint32_t steps = admission.admit_inputs(windows, timers);
    AGENTGPU_ASSERT(steps <= Team::kSteps);
    send_unasked(windows, steps);
    return admission.order(steps);
  }

  // Owed notices, and calls for workers.
  AGENTGPU_LANE void send_unasked(uint32_t windows, uint32_t steps) {
    static_assert(limits::kClients <= kStepsMax, "each window has room for a chore");
    team_.each(windows, [&](uint32_t w) {
      const uint32_t port = scratch_.windows[w].port;
      if (SessionLists<Team>(shard_).first(port) == kNoRef) return;
      Publisher<Team>(shard_).send_owed(port, arithmetic::min(kStepsMax / windows, kSerialWorkMax));
    });
    team_.one([&] {
      SessionLists<Team>(shard_).apply_updates();
      Queues<Team>(shard_).hand_out(windows);
      state_.is_crowded = steps > Team::kSteps / 4 * 3;
    });
  }

  AGENTGPU_LANE void run_waves(uint32_t count, bool is_recorded) {
    Wave<Team> wave(team_, shard_, is_recorded);
    for (uint32_t side = 0; count > 0; side ^= 1) {
      uint16_t* const members = scratch_.waves[side].data();
      wave.run(members, count);
      const bool is_chained = team_.agree([&] { return state_.is_chained != 0; });
      count = is_chained ? wave.successors(members, count, scratch_.waves[side ^ 1].data()) : 0;
    }
    if constexpr (TakesStrips<Team>) SessionPrefetcher<Team>(shard_).rest();  // In case there was no wave.
  }

  template <typename AfterRound>
  AGENTGPU_LANE void end_round(AfterRound& after_round) {
    AGENTGPU_ASSERT(state_.list_update_count == 0 && state_.serial_step_count == 0 && state_.open_count == 0);
    AGENTGPU_ASSERT(state_.log.changes == 0);
    AGENTGPU_ASSERT(state_.sessions <= shard_.sessions_max && state_.leases <= shard_.leases_max);
    if (state_.made_progress != 0) {
      ++state_.totals[shm::kRounds];
      state_.quiet_since_ns = state_.now_ns;
    }
    state_.is_watched = state_.watcher_count > 0 && Queries<Team>(shard_).tend_watches();
    if (state_.now_ns - state_.reported_ns >= kReportPeriodNs) report();
    after_round(state_.now_ns - shard_.clock_offset_ns, state_.made_progress != 0);
  }

  [[nodiscard]] AGENTGPU_LANE int64_t next_due_ns() const {
    const int64_t due_ns = arithmetic::min(TimerTree<Team>(shard_).earliest_ns(), state_.next_expiry_ns);
    return arithmetic::min(due_ns, Release<Team>::next_ns(shard_));
  }

  // Only inputs and decisions start the quiet spell anew. Housekeeping finishes, and the team leaves.
  [[nodiscard]] AGENTGPU_LANE Mood mood() const {
    if (Release<Team>::is_in_progress(state_.cohorts)) return Mood::kBusy;
    if (state_.orders != 0) return (state_.orders & Control::kStop) != 0 ? Mood::kStopping : Mood::kIdle;
    const bool is_quiet =
        state_.made_progress == 0 && state_.now_ns - state_.quiet_since_ns >= shard_.park_after_ns;
    return is_quiet && next_due_ns() > state_.now_ns ? Mood::kIdle : Mood::kBusy;
  }

  [[nodiscard]] AGENTGPU_LANE Outlook outlook() const {
    return {mood(), state_.lister_count > 0, state_.is_watched,
            state_.now_ns - state_.census_ns >= Census<Team>::kPeriodNs};
  }

  AGENTGPU_LANE void report() {
    const int64_t due_ns = arithmetic::min(TimerTree<Team>(shard_).earliest_ns(), state_.now_ns);
    state_.totals[shm::kTimerLagNs] = static_cast<uint64_t>(state_.now_ns - due_ns);
    state_.reported_ns = state_.now_ns;
    state_.totals[shm::kSessions] = state_.sessions;
    state_.totals[shm::kLastRoundNs] = static_cast<uint64_t>(state_.now_ns - shard_.clock_offset_ns);
    Team::poke(shard_.control->heartbeat_ns, state_.now_ns);
    for (uint32_t i = 0; i < shm::kCounterCount; ++i)
      Team::poke(shard_.counters->totals[i], state_.totals[i]);
    if (shard_.cohorts != nullptr) Ledger<Team>(shard_).report();
  }

  AGENTGPU_LANE void arrive() {
    if (team_.agree([&] { return state_.attachments_version != shard_.attachments_version; })) update_ports();
    cancel_parking();
  }

  // Takes in the clients that came and went while the team was away.
  AGENTGPU_LANE void update_ports() {
    team_.each(limits::kClients, [&](uint32_t number) {
      const Attachment& attachment = shard_.attachments[number];
      Port& port = shard_.ports[number];
      if (port.attached_handle != attachment.handle) {
        if (port.span > 0) Team::set(state_.cohorts.has_lost_ring, 1U);
        port = {};
        port.handle = port.attached_handle = attachment.handle;
        port.input_head = port.decision_head = port.decision_tail = port.published_tail = shm::kFirstPosition;
        SessionLists<Team>(shard_).defer_update(number);
      }
      port.segment = attachment.segment;
      port.outbox = attachment.outbox;
      port.space = attachment.space;
      Window& window = scratch_.windows[kFirstWaitingWindow + number];
      window.port = static_cast<uint16_t>(number);
      window.end = kFirstReleasedStep + Team::kSteps;
    });
    team_.each(shard_.polled_count, [&](uint32_t turn) {
      Port& port = shard_.ports[shard_.polled[turn]];
      port.turn = static_cast<uint16_t>(turn);
      if constexpr (TakesStrips<Team>) IdlePorts<Team>(shard_).mark_active(port);
      if (port.handle != 0) Team::poke(shard_.control->news[shard_.polled[turn]], port.published_tail);
    });
    team_.one([&] {
      for (uint32_t i = 0; i < state_.list_update_count; ++i) {
        SessionLists<Team>(shard_).orphan(scratch_.list_updates[i]);
        Queues<Team>(shard_).take_back(scratch_.list_updates[i]);
      }
      Queries<Team>(shard_).prune();
      state_.list_update_count = state_.first_turn = 0;
      state_.attachments_version = shard_.attachments_version;
      state_.copied_round = ++state_.round;  // No range has this date.
      scratch_.windows[kTimerWindow].end = Team::kSteps;
    });
    if (team_.agree([&] { return state_.cohorts.has_lost_ring != 0; }))
      WaitingEvents<Team>(shard_).count_anew(team_);
  }

  // After this the team makes one more round, and leaves only if that finds nothing.
  AGENTGPU_LANE void announce_parking() {
    team_.one([&] { state_.parkings = state_.parkings % (1U << 30) + 1; });
    team_.each(shard_.polled_count, [&](uint32_t turn) {
      const Port& port = shard_.ports[shard_.polled[turn]];
      const uint32_t wants_room = known_room(port) < kAmpleRoom ? shm::kWantsRoom : 0;
      Team::poke(port.segment->parked, state_.parkings << 1 | wants_room);
    });
    // Pairs with the fence in `Channel::must_ring`: either the next round sees a client's index, or
    // that client sees the flag. The barriers on both sides extend it to every lane.
    team_.one([] { Team::full_fence(); });
  }

  AGENTGPU_LANE void cancel_parking() {
    team_.each(shard_.polled_count,
               [&](uint32_t turn) { Team::poke(shard_.ports[shard_.polled[turn]].segment->parked, 0U); });
  }

  AGENTGPU_LANE void leave() {
    report();
    // The host reads it only after the team has left.
    const int64_t due_ns = next_due_ns();
    Team::poke(shard_.control->next_due_ns,
               due_ns == kNever ? kNever : arithmetic::subtract(due_ns, shard_.clock_offset_ns));
  }

  Team& team_;
  const Shard& shard_;
  State& state_;
  Scratch& scratch_;
};

}  // namespace agentgpu::device

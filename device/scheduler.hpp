// The body of the persistent kernel, and of the CPU engine's thread. It makes rounds until it is told to stop
// or has nothing to do. A round has five phases:
//
//   poll      finds the clients that have inputs               round/poll.hpp
//   admit     copies and validates a fair share of them        round/admission.hpp
//   order     lines up the steps of each session               round/order.hpp
//   step      runs the rules, in cohorts of one route          round/wave.hpp
//   publish   shows the decisions to the clients               round/publisher.hpp
#pragma once

#include "device/cohorts/release.hpp"
#include "device/observe/listing.hpp"
#include "device/round/admission.hpp"
#include "device/round/attachments.hpp"
#include "device/round/housekeeping.hpp"
#include "device/round/order.hpp"
#include "device/round/parked_flags.hpp"
#include "device/round/poll.hpp"
#include "device/round/wave.hpp"

namespace agentgpu::device {

enum class Activity : uint8_t { kBusy, kIdle, kStopping };

template <typename Team>
class Scheduler {
 public:
  AGENTGPU_LANE Scheduler(Team& team, const Shard& shard)
      : team_(team), shard_(shard), state_(*shard.state), scratch_(*shard.scratch) {}

  // One lane calls `after_round(host_ns, made_progress)`.
  template <typename AfterRound>
  AGENTGPU_LANE void serve(AfterRound after_round) {
    ParkedFlags<Team> parked_flags(team_, shard_);
    Attachments<Team>(team_, shard_).take_in();
    parked_flags.lower();
    bool is_parking = false;
    for (Summary summary = team_.decide([&] { return next_round(); });;) {
      round(summary);
      summary = team_.decide([&] {
        housekeeping().end_round();
        after_round(state_.now_ns - shard_.clock_offset_ns, state_.made_progress != 0);
        return next_round();
      });
      const Activity activity = summary.activity;
      const bool leaves = activity == Activity::kStopping || (is_parking && activity == Activity::kIdle);
      if (leaves || summary.is_census_due) Census<Team>(shard_).publish(team_);
      if (leaves) break;
      if (is_parking) parked_flags.lower();
      is_parking = activity == Activity::kIdle;
      if (is_parking) parked_flags.raise();
    }
    team_.one([&] { housekeeping().report_leaving(); });
  }

 private:
  // All that the lanes must agree on between two rounds, so that it takes one barrier.
  struct Summary {
    Activity activity;
    bool has_listings;  // Or a count of orphans.
    bool is_watched;
    bool is_census_due;
  };

  // A round either releases events that have waited for a cohort, or admits timers and inputs.
  struct Work {
    uint32_t released;
    uint32_t windows;
    uint32_t timers;

    [[nodiscard]] constexpr bool has_steps() const { return released + windows + timers > 0; }
  };

  AGENTGPU_LANE void round(Summary summary) {
    const ChangeLogWriter<Team> log_writer(shard_);
    const Demand demand = Poll<Team>(team_, shard_).run();
    if (!log_writer.open_page(team_)) return;  // The journal is behind.
    const Work work = choose_work(demand.windows);
    if (work.has_steps() || summary.has_listings) {
      // One warp can do a short round alone, and then needs no barriers.
      const bool is_short = demand.is_small && work.released + work.timers == 0 && !summary.has_listings;
      if (team_.narrow(is_short && shard_.tuning.short_rounds)) {
        if (work.has_steps()) {
          const uint32_t first_wave = work.released > 0 ? work.released : order(admit(work, summary));
          step(first_wave, summary);
        }
        publish(work, summary);
      }
      team_.widen();
    }
    log_writer.close_page(team_);
  }

  // Returns the steps that are left for the waves.
  AGENTGPU_LANE auto admit(Work work, Summary summary) {
    const auto steps = admission().admit_inputs(work.windows, work.timers, is_recorded(summary));
    send_backlog(work.windows);
    return steps;
  }

  // Returns the size of the first wave, which has each session's first step.
  template <typename Steps>
  AGENTGPU_LANE uint32_t order(Steps steps) {
    return Order<Team>(team_, shard_).run(steps);
  }

  // Each further wave has the steps that waited for those of the wave before.
  AGENTGPU_LANE void step(uint32_t count, Summary summary) {
    Wave<Team> wave(team_, shard_, is_recorded(summary));
    for (uint32_t side = 0; count > 0; side ^= kStepsMax) {
      const uint16_t* const members = &scratch_.waves[side];
      count =
          wave.run(members, count) ? wave.successors(members, count, &scratch_.waves[side ^ kStepsMax]) : 0;
    }
  }

  // The decisions are in the rings already. This moves the indexes that let the clients see them.
  AGENTGPU_LANE void publish(Work work, Summary summary) {
    if (work.has_steps()) {
      admission().consume_inputs(work.windows);
      if (lets_events_wait(shard_)) WaitingEvents<Team>(shard_).settle(team_);
    }
    if (summary.has_listings) {
      Listing<Team>(team_, shard_).advance();
      if (team_.agree([&] { return state_.is_counting_orphans; })) Orphans<Team>(shard_).count_slice(team_);
    }
    Publisher<Team>(shard_).publish_indexes(team_);
  }

  AGENTGPU_LANE Work choose_work(uint32_t busy_ports) {
    const bool has_timers = team_.decide([&] {
      housekeeping().keep_time();
      if (busy_ports == 0 && state_.leases > 0) Queues<Team>(shard_).tidy_returned();
      return TimerTree<Team>(shard_).earliest_ns() <= state_.now_ns;
    });
    const uint32_t released = lets_events_wait(shard_) ? Release<Team>(team_, shard_).start(busy_ports) : 0;
    return {released, released > 0 ? 0 : busy_ports,
            released == 0 && has_timers ? admission().admit_timers() : 0};
  }

  // Sends the notices that found no room earlier, and hands queued calls to workers.
  AGENTGPU_LANE void send_backlog(uint32_t windows) {
    static_assert(limits::kClients <= kStepsMax, "each window has room for a list update");
    team_.each(windows, [&](uint32_t w) {
      const uint32_t port = scratch_.windows[w].port;
      if (SessionLists<Team>(shard_).first(port) == kNoRef) return;
      Publisher<Team>(shard_).send_owed(port, arithmetic::min(kStepsMax / windows, kSerialWorkMax));
    });
    team_.one([&] {
      SessionLists<Team>(shard_).apply_updates();
      Queues<Team>(shard_).hand_out(windows);
    });
  }

  [[nodiscard]] AGENTGPU_LANE Activity current_activity() const {
    using enum Activity;
    if (Release<Team>::is_in_progress(state_.cohorts)) return kBusy;
    if ((state_.commands & Control::kLeave) != 0)
      return (state_.commands & Control::kStop) != 0 ? kStopping : kIdle;
    const bool parks_alone = shard_.shards == 1 || shard_.virtual_now_ns >= 0;
    return state_.is_quiet && parks_alone ? kIdle : kBusy;
  }

  // One lane.
  [[nodiscard]] AGENTGPU_LANE Summary next_round() const {
    const Summary summary{current_activity(), state_.lister_count > 0 || state_.is_counting_orphans,
                          state_.is_watched, state_.now_ns - state_.census_ns >= Census<Team>::kPeriodNs};
    housekeeping().begin_round();
    return summary;
  }

  [[nodiscard]] AGENTGPU_LANE bool is_recorded(Summary summary) const {
    return summary.is_watched || shard_.log != nullptr;
  }
  [[nodiscard]] AGENTGPU_LANE Admission<Team> admission() const { return {team_, shard_}; }
  [[nodiscard]] AGENTGPU_LANE Housekeeping<Team> housekeeping() const { return Housekeeping<Team>(shard_); }

  Team& team_;
  const Shard& shard_;
  State& state_;
  Scratch& scratch_;
};

}  // namespace agentgpu::device

// The fourth phase of a round. A wave holds the oldest remaining step of each session. Its steps can't affect
// each other, so they are free to run in cohorts, and side by side.
#pragma once

#include "device/cohorts/waiting_events.hpp"
#include "device/observe/route_counters.hpp"
#include "device/queues/queues.hpp"
#include "device/round/stepper.hpp"
#include "device/sharing/sharing.hpp"

namespace agentgpu::device {

template <typename Team>
class Wave {
 public:
  AGENTGPU_LANE Wave(Team& team, const Shard& shard, bool is_recorded)
      : team_(team),
        shard_(shard),
        state_(*shard.state),
        scratch_(*shard.scratch),
        is_recorded_(is_recorded) {}

  // New sessions go second: making room for them may erase a session that another step has found. Returns
  // whether any of the round's steps has a successor.
  AGENTGPU_LANE bool run(const uint16_t* members, uint32_t count) {
    resolve(members, count);
    if (shard_.cohorts != nullptr) admit_events(members, count);
    for (;; members = scratch_.opens.data()) {
      step_cohorts(members, count);
      const Left left = team_.decide([&] {
        SessionLists<Team>(shard_).apply_updates();
        if (state_.serial_step_count > 0) run_serial_steps();
        if (state_.open_count > 0) make_room(state_.open_count);
        return Left{state_.open_count > 0, state_.is_chained != 0};
      });
      if (!left.has_opens) return left.has_successors;
      count = create_sessions(members, count);
    }
  }

  // Lists the steps that waited for these. Returns how many.
  AGENTGPU_LANE uint32_t successors(const uint16_t* members, uint32_t count, uint16_t* next) {
    return team_.scan(
        count, [&](uint32_t k) { return scratch_.steps[members[k]].successor != Step::kNone ? 1U : 0U; },
        [&](uint32_t k, uint32_t before, uint32_t has_one) {
          if (has_one == 0) return;
          const uint16_t i = members[k];
          next[before] = scratch_.steps[i].successor;
          if (next[before] == i) scratch_.steps[i] = scratch_.displaced[i];
        });
  }

 private:
  struct Left {
    bool has_opens;
    bool has_successors;
  };

  // For fewer steps than this, a strip costs more than it saves.
  static constexpr uint32_t kStripMin = 3;

  // Finds each step's session and route. A waiting event takes the place of its session's step.
  AGENTGPU_LANE void resolve(const uint16_t* members, uint32_t count) {
    if (lets_events_wait(shard_)) take_waiting_events(members, count);
    if constexpr (TakesStrips<Team>) {
      count = EventRouter<Team>(shard_).route({members, count}, scratch_.cohorts.data());
      members = scratch_.cohorts.data();
      SessionPrefetcher<Team>(shard_).guess_missing({members, count});
    }
    team_.each(count, [&](uint32_t i) { resolve_step(members[i]); });
  }

  AGENTGPU_RARE void take_waiting_events(const uint16_t* members, uint32_t count) {
    team_.each(count, [&](uint32_t k) {
      const uint32_t i = members[k];
      Step& step = scratch_.steps[i];
      if (i >= scratch_.windows[step.window].end) return;
      find_session(step, scratch_.slots[i]);
      if (step.ref != kNoRef) WaitingEvents<Team>(shard_).take_waiting(i);
    });
  }

  // Enters the new events in the ledger, and lets those wait that may.
  AGENTGPU_RARE void admit_events(const uint16_t* members, uint32_t count) {
    team_.each(count, [&](uint32_t k) {
      const uint32_t i = members[k];
      if (scratch_.steps[i].kind != Step::Kind::kEvent || scratch_.steps[i].window == kTimerWindow) return;
      const Window& window = scratch_.windows[scratch_.steps[i].window];
      const Port& port = shard_.ports[window.port];
      const uint32_t position = port.input_head + (i - window.first);
      Transition<Team>(shard_).screen(scratch_.steps[i], scratch_.slots[i]);
      const int64_t submitted_ns = Ledger<Team>(shard_).admit(i, *port.segment, position);
      if (lets_events_wait(shard_)) WaitingEvents<Team>(shard_).offer(i, position, submitted_ns);
    });
  }

  AGENTGPU_RARE void start_events(const uint16_t* members, uint32_t count) {
    team_.each(count, [&](uint32_t k) {
      if (scratch_.steps[members[k]].kind == Step::Kind::kEvent) Ledger<Team>(shard_).start(members[k]);
    });
  }

  // Confirms the guess, or corrects it. Returns whether there is a session, and it owes a notice.
  AGENTGPU_LANE bool find_session(Step& step, const shm::InputSlot& input) const {
    if (step.kind >= Step::Kind::kServe && step.kind <= Step::Kind::kMalformed) {
      step.ref = kNoRef;
      return false;
    }
    const auto take = [&](const Session& header) {
      step.state = header.state;
      return header.is(Session::kOwesNotice);
    };
    // A wrong guess is another lane's session, whose flags may be changing.
    const bool has_guess = step.record != nullptr || SessionTable<Team>(shard_).guess_record(step);
    if (has_guess && Team::load(step.session()).key == key_of(input) && step.session().space == step.space) {
      if (const Session& header = Team::load(step.session()); header.is(Session::kLive)) [[likely]]
        return take(header);
    }
    step.ref = SessionTable<Team>(shard_).find(key_of(input), step.space, step.hash);
    return step.ref != kNoRef && take(*(step.record = &session_at(shard_, step.ref)));
  }

  AGENTGPU_LANE void resolve_step(uint32_t i) {
    Step& step = scratch_.steps[i];
    const shm::InputSlot& input = *step.input;
    if (i >= scratch_.windows[step.window].end) {
      step.kind = Step::Kind::kSkip;
      return;
    }

    if (find_session(step, input)) Publisher<Team>(shard_).catch_up(step);
    Transition<Team>(shard_).route(step, input);
  }

  // What touches the queues, the queries or shared amounts, and so takes one lane at a time.
  AGENTGPU_RARE void run_serial_steps() {
    for (uint32_t i = 0; i < state_.serial_step_count; ++i) {
      Step& step = scratch_.steps[scratch_.serial_steps[i]];
      const shm::InputSlot& input = *step.input;
      if (step.kind == Step::Kind::kList || step.kind == Step::Kind::kWatch) {
        Queries<Team>(shard_).start(step, input);
      } else {
        Queues<Team>(shard_).follow(step, input);
        if (step.ref == kNoRef || !step.session().is(Session::kShares)) continue;
        const bool is_new = step.kind == Step::Kind::kOpen && step.status == shm::Status::kApplied;
        Sharing<Team>(shard_).follow(step.session(), is_new);
      }
    }
    state_.serial_step_count = 0;
  }

  // Gives the wave's opens their records, in order while there is room. Returns how many they are.
  AGENTGPU_LANE uint32_t create_sessions(const uint16_t* members, uint32_t count) {
    const uint32_t opens = team_.scan(
        count,
        [&](uint32_t i) { return scratch_.steps[members[i]].outcome == Outcome::kAwaitsRecord ? 1U : 0U; },
        [&](uint32_t i, uint32_t before, uint32_t is_open) {
          if (is_open != 0) scratch_.opens[before] = members[i];
        });
    team_.each(opens, [&](uint32_t i) {
      if (i == 0) {
        AGENTGPU_ASSERT(opens == state_.open_count);
        state_.open_count = 0;
      }
      Step& step = scratch_.steps[scratch_.opens[i]];
      step.outcome = Outcome::kNotRun;
      if (i >= state_.granted_opens) return Transition<Team>(shard_).turn_away(step);
      const uint64_t run = state_.last_run - uint64_t{state_.granted_opens - 1 - i} * shard_.shards;
      Transition<Team>(shard_).create(step, *step.input, run, step.sender->handle);
    });
    team_.each(state_.granted_opens, [&](uint32_t i) {
      Session& session = scratch_.steps[scratch_.opens[i]].session();
      session.settings = SharedSettings<Team>(shard_).share(session.settings);
    });
    return opens;
  }

  AGENTGPU_LANE void make_room(uint32_t opens) {
    AGENTGPU_ASSERT(state_.sessions <= shard_.sessions_max);
    const uint32_t room = shard_.sessions_max - state_.sessions;
    const uint32_t evicted =
        opens > room ? SessionLists<Team>(shard_).forget_finals(opens - room, kNever) : 0;
    state_.totals[shm::kEvicted] += evicted;
    state_.granted_opens = arithmetic::min(opens, room + evicted);
    state_.sessions += state_.granted_opens;
    state_.last_run += uint64_t{state_.granted_opens} * shard_.shards;  // The runs between are the others'.
  }

  AGENTGPU_LANE void step_cohorts(const uint16_t* members, uint32_t count) {
    team_.group(
        count, [&](uint32_t i) { return uint32_t{scratch_.steps[members[i]].route}; },
        [&](uint32_t i, uint32_t position) { scratch_.cohorts[position] = members[i]; },
        [&](uint32_t route, uint32_t size) { count_cohort(route, size); });
    if (shard_.cohorts != nullptr) start_events(members, count);
    team_.strips(count, [&](uint32_t first, uint32_t size) AGENTGPU_INLINED {
      if constexpr (TakesStrips<Team>) {
        if (size >= kStripMin) return StripStepper<Team>(shard_, is_recorded_).run(team_, first, size, count);
      }
      for (uint32_t at = first; at < first + size; ++at) Stepper<Team>(shard_, is_recorded_).run(at);
    });
  }

  AGENTGPU_LANE void count_cohort(uint32_t route, uint32_t size) {
    if (route == 0) return;
    if (shard_.cohorts != nullptr) {
      CohortState& cohorts = state_.cohorts;
      shard_.cohorts->cohort_sizes[route] = static_cast<uint16_t>(size);
      if (cohorts.cohort_size > 0 && cohorts.is_cohort_counted++ > 0) return;
      size = arithmetic::max(size, cohorts.cohort_size);
    }
    device::count_cohort<Team>(shard_, route, size);
  }

  Team& team_;
  const Shard& shard_;
  State& state_;
  Scratch& scratch_;
  bool is_recorded_;
};

}  // namespace agentgpu::device

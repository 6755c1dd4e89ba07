// The second phase of a round: gives each busy port a fair share, copies its inputs, and validates the copy.
#pragma once

#include "device/round/input.hpp"
#include "device/round/pending_ports.hpp"
#include "device/sessions/timer_tree.hpp"

namespace agentgpu::device {

template <typename Team>
class Admission {
 public:
  // Timers get up to half of a round, so the first window always has room for the longest input.
  static constexpr uint32_t kTimersMax = Team::kSteps / 2;
  static_assert(Team::kSteps - kTimersMax >= shm::kInputSlotsMax && Team::kSteps <= kStepsMax);

  AGENTGPU_LANE Admission(Team& team, const Shard& shard)
      : team_(team), shard_(shard), state_(*shard.state), scratch_(*shard.scratch) {}

  // Makes steps of the timers that are due, and returns how many.
  AGENTGPU_LANE uint32_t admit_timers() {
    mark<Mark::kTimers>();
    TimerTree<Team>(shard_).collect(team_, [&](const Session& session) { return admit_timer(session); });
    return team_.agree([&] { return arithmetic::min(state_.timer_count, uint32_t{kTimersMax}); });
  }

  // Makes steps of a fair share of each window, after the timers'. Returns the numbers of those that are
  // still to run, in order.
  AGENTGPU_LANE auto admit_inputs(uint32_t windows, uint32_t timers, [[maybe_unused]] bool is_recorded) {
    const uint32_t inputs = share_out(windows, timers);
    AGENTGPU_ASSERT(timers + inputs <= Team::kSteps);
    const auto steps = [&] {
      if constexpr (TakesStrips<Team>) {
        return admit_in_order(windows, timers, inputs, is_recorded);
      } else {
        admit_side_by_side(windows, timers, inputs);
        return AllSteps{timers + inputs};
      }
    }();
    if (shard_.step_work_max > kUsualWork) enforce_work_share(windows);
    return steps;
  }

  // Moves past the slots that were admitted. If events may wait, `WaitingEvents::settle` frees the slots.
  AGENTGPU_LANE void consume_inputs(uint32_t windows) {
    team_.each(windows, [&](uint32_t w) {
      const Window& window = scratch_.windows[w];
      Port& port = shard_.ports[window.port];
      if (may_start_next_round(w, windows)) Team::lower(state_.first_turn, w << 16 | port.turn);
      AGENTGPU_ASSERT(window.first <= window.end && window.end <= window.copied_end);
      AGENTGPU_ASSERT(window.copied_end - window.first <= port.input_slots);
      if (window.end == window.first) return;
      port.input_head += window.end - window.first;
      port.next_input_slots = 0;
      if (lets_events_wait(shard_)) {
        port.span += static_cast<uint16_t>(window.end - window.first);
      } else {
        mark_pending<Team>(shard_, port);
      }
      Team::set(state_.made_progress, 1U);
    });
  }

 private:
  static constexpr uint32_t kRoundWork = Team::kSteps * kUsualWork;

  // For `TimerTree::collect`. A timer goes through the round as an input with only a key.
  AGENTGPU_LANE bool admit_timer(const Session& session) {
    const uint32_t work = shard_.tables.spaces[session.space].step_work;
    if (work > kUsualWork && Team::add(state_.timer_work, work) >= kRoundWork) return false;
    const uint32_t i = Team::add(state_.timer_count, 1U);
    if (i >= kTimersMax) return false;
    scratch_.slots[i] = input_with(session.key);
    SessionTable<Team>(shard_).start_step(i, Step::Kind::kTimer, {kTimerWindow, session.space, shard_.ports});
    return true;
  }

  [[nodiscard]] AGENTGPU_LANE SessionTable<Team>::Origin origin_of(uint32_t w) const {
    return {w, scratch_.windows[w].space, &shard_.ports[scratch_.windows[w].port]};
  }

  AGENTGPU_RARE auto admit_in_order(uint32_t windows, uint32_t timers, uint32_t inputs, bool is_recorded) {
    state_.is_nearly_full = timers + inputs > Team::kSteps / 4 * 3;
    for (uint32_t w = 0; w < windows; ++w) SessionPrefetcher<Team>(shard_).copy_inputs(scratch_.windows[w]);

    DirectStepper<Team> direct(shard_, is_recorded);
    for (uint32_t i = 0; i < timers; ++i) direct.defer(i);
    for (uint32_t w = 0; w < windows; ++w) {
      Window& window = scratch_.windows[w];
      const auto origin = origin_of(w);
      for (uint32_t i = window.first; (i = direct.take(i, window.end, origin)) < window.end; ++i)
        direct.start_and_defer(i, classify(i, window), origin);
    }
    return direct.run(timers + inputs);
  }

  AGENTGPU_LANE void admit_side_by_side(uint32_t windows, uint32_t timers, uint32_t inputs) {
    team_.copy(
        inputs, [&](uint32_t input) -> shm::InputSlot& { return scratch_.slots[timers + input]; },
        [&](uint32_t input) {
          const uint32_t i = timers + input;
          const uint32_t w = window_of(i, windows);
          scratch_.steps[i].window = static_cast<uint16_t>(w);
          const Port& port = shard_.ports[scratch_.windows[w].port];
          return &port.segment->inputs.at(port.input_head + (i - scratch_.windows[w].first));
        });
    team_.each(inputs, [&](uint32_t input) {
      const uint32_t i = timers + input;
      const uint32_t w = scratch_.steps[i].window;
      SessionTable<Team>(shard_).start_step(i, classify(i, scratch_.windows[w]), origin_of(w));
    });
  }

  // Sizes the windows, and reserves room for their decisions. Returns the slots in all of them.
  AGENTGPU_LANE uint32_t share_out(uint32_t windows, uint32_t timers) {
    if (windows == 0) return 0;
    const uint32_t budget = Team::kSteps - timers;
    const uint32_t share = arithmetic::max(budget / windows, shm::kInputSlotsMax);
    if (shard_.step_work_max > kUsualWork) share_work(windows);
    const uint32_t wanted = team_.scan(
        windows, [&](uint32_t w) { return arithmetic::min(scratch_.windows[w].wanted_slots, share); },
        [&](uint32_t w, uint32_t before, uint32_t slots) {
          Window& window = scratch_.windows[w];
          window.first = timers + arithmetic::min(before, budget);
          window.end = window.copied_end = timers + arithmetic::min(before + slots, budget);
          const uint32_t reserved = (window.end - window.first) * shm::kRoomPerInputSlot;
          shard_.ports[window.port].spare_slots -= static_cast<int32_t>(reserved);
          AGENTGPU_ASSERT(shard_.ports[window.port].spare_slots >= 0);
        });
    return arithmetic::min(wanted, budget);
  }

  // The windows of namespaces with long rules share kRoundWork in turn. The first always gets one input.
  AGENTGPU_RARE void share_work(uint32_t windows) {
    const auto work_of = [&](uint32_t w) {
      return shard_.tables.spaces[scratch_.windows[w].space].step_work;
    };
    team_.scan(
        windows,
        [&](uint32_t w) {
          Window& window = scratch_.windows[w];
          if (work_of(w) <= kUsualWork) return 0U;
          const uint32_t least = arithmetic::max<uint32_t>(shard_.ports[window.port].next_input_slots, 1);
          const uint32_t share = arithmetic::max(kRoundWork / work_of(w) / windows, least);
          window.wanted_slots = arithmetic::min(window.wanted_slots, share);
          return arithmetic::min(window.wanted_slots * work_of(w), uint32_t{kRoundWork});
        },
        [&](uint32_t w, uint32_t before, uint32_t work) {
          if (work > 0 && before > 0 && before + work > kRoundWork) scratch_.windows[w].wanted_slots = 0;
        });
  }

  // A window that was enlarged for one long input admits one input, even if the client rewrites the slots.
  AGENTGPU_RARE void enforce_work_share(uint32_t windows) {
    team_.each(windows, [&](uint32_t w) {
      Window& window = scratch_.windows[w];
      const bool is_limited = shard_.tables.spaces[window.space].step_work > kUsualWork;
      if (!is_limited || shard_.ports[window.port].next_input_slots == 0 || window.end == window.first)
        return;
      const bool is_well_formed = scratch_.steps[window.first].kind != Step::Kind::kMalformed;
      window.end = window.first + (is_well_formed ? scratch_.slots[window.first].slots : 1);
    });
  }

  // The next round starts with the window that filled this one, or else with the second. But it never passes
  // over one that got nothing, because earlier windows took all of its session's waves, or all the work.
  [[nodiscard]] AGENTGPU_LANE bool may_start_next_round(uint32_t w, uint32_t windows) const {
    const Window& window = scratch_.windows[w];
    if (w > 0 && window.end == window.first && shard_.ports[window.port].wanted_slots > 0) return true;
    const bool filled_by_first = scratch_.windows[0].copied_end == Team::kSteps;
    if (filled_by_first || scratch_.windows[windows - 1].first < Team::kSteps) return w == 1;
    return window.first < Team::kSteps && window.copied_end == Team::kSteps;
  }

  [[nodiscard]] AGENTGPU_LANE uint32_t window_of(uint32_t step, uint32_t windows) const {
    uint32_t low = 0;
    for (uint32_t size = windows; size > 1; size -= size / 2) {
      if (scratch_.windows[low + size / 2].first <= step) low += size / 2;
    }
    return low;
  }

  static constexpr bool starts_input(const shm::InputSlot& slot) {
    using enum shm::InputKind;
    const bool is_known =
        (slot.kind >= kOpen && slot.kind <= kWatch) || slot.kind == kDisown || slot.kind == kIdle;
    return is_known && slot.slots >= 1 && slot.slots <= shm::kInputSlotsMax;
  }

  // Any slot that is not part of a well-formed input gets a refusal of its own, or shares its head's.
  AGENTGPU_LANE Step::Kind classify(uint32_t i, Window& window) {
    const shm::InputSlot& slot = scratch_.slots[i];
    if (slot.kind == shm::InputKind::kEvent && slot.slots == 1) [[likely]]
      return Step::Kind::kEvent;
    return classify_other(i, window);
  }

  AGENTGPU_RARE Step::Kind classify_other(uint32_t i, Window& window) {
    const shm::InputSlot& slot = scratch_.slots[i];
    if (slot.kind == shm::InputKind::kContinuation && slot.slots <= i - window.first) {
      const shm::InputSlot& head = scratch_.slots[i - slot.slots];
      if (starts_input(head) && head.slots > slot.slots) return Step::Kind::kSkip;
    }
    if (slot.kind == shm::InputKind::kSpent) return Step::Kind::kSkip;
    if (!starts_input(slot)) return Step::Kind::kMalformed;
    if (slot.kind == shm::InputKind::kInspect && slot.slots < shm::kInspectSlots)
      return Step::Kind::kMalformed;
    if (i + slot.slots > window.copied_end) return leave_for_later(i, window);
    for (uint32_t distance = 1; distance < slot.slots; ++distance) {
      const shm::InputSlot& next = scratch_.slots[i + distance];
      if (next.kind != shm::InputKind::kContinuation || next.slots != distance) return Step::Kind::kMalformed;
    }
    static_assert(static_cast<int>(Step::Kind::kWatch) == static_cast<int>(shm::InputKind::kWatch) &&
                  static_cast<int>(Step::Kind::kIdle) == static_cast<int>(shm::InputKind::kIdle));
    return static_cast<Step::Kind>(slot.kind);
  }

  // For an input whose end is beyond this round's share.
  AGENTGPU_LANE Step::Kind leave_for_later(uint32_t i, Window& window) {
    Port& port = shard_.ports[window.port];
    const uint32_t slots = scratch_.slots[i].slots;
    if (i + slots - window.first > port.input_slots)
      return Step::Kind::kMalformed;  // It was never published.
    Team::lower(window.end, i);
    if (i == window.first) {
      port.next_input_slots = static_cast<uint8_t>(slots);
      Team::set(state_.made_progress, 1U);  // The next round shares out differently.
    }
    return Step::Kind::kSkip;
  }

  Team& team_;
  const Shard& shard_;
  State& state_;
  Scratch& scratch_;
};

}  // namespace agentgpu::device

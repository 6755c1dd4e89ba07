// Holds events back while they wait for a cohort, and takes them out again when `Release` says so.
//
// A session has at most one waiting event, and any other step for it brings that one out first. So nothing
// about the session changes meanwhile, and the event keeps its route.
#pragma once

#include "device/cohorts/ledger.hpp"
#include "device/round/input.hpp"
#include "device/round/pending_ports.hpp"
#include "device/sessions/timer_tree.hpp"

namespace agentgpu::device {

template <typename Team>
class WaitingEvents {
 public:
  // An event this far behind its ring's newest input goes at once, or it would hold up its client.
  static constexpr uint32_t kSpanMax = limits::kInputSlots / 4 * 3;
  // Releases are not rationed, so only this much work of long rules may wait, in units of `kUsualWork`.
  static constexpr uint32_t kWeightMax = 4 * limits::kCohort;

  AGENTGPU_LANE explicit WaitingEvents(const Shard& shard)
      : shard_(shard), tables_(*shard.cohorts), state_(shard.state->cohorts), scratch_(*shard.scratch) {}

  [[nodiscard]] AGENTGPU_LANE WaitingRing* ring_of(WaitingSlot waiting_slot) const {
    return shard_.attachments[waiting_slot / limits::kInputSlots].waiting_ring;
  }
  [[nodiscard]] AGENTGPU_LANE const Waiter& waiter_at(WaitingSlot waiting_slot) const {
    return ring_of(waiting_slot)->waiters[waiting_slot % limits::kInputSlots];
  }

  // The last moment to start an event.
  [[nodiscard]] AGENTGPU_LANE int64_t due_ns(int64_t submitted_ns) const {
    const int64_t deadline_ns = shard_.policy.deadline_ns;
    const bool has_windows = shard_.policy.kind == shm::Policy::Kind::kWindow && deadline_ns > 0;
    return submitted_ns + deadline_ns - (has_windows ? submitted_ns % deadline_ns + 1 : 0);
  }

  // Whether the port's event at `position` goes before it is due.
  [[nodiscard]] static AGENTGPU_LANE bool is_forced(const Port& port, uint32_t position) {
    return port.has_left || port.input_head - position > kSpanMax;
  }

  // For a checked event. Unless that is about to run after all, its step is skipped.
  AGENTGPU_LANE void offer(uint32_t i, uint32_t position, int64_t submitted_ns) const {
    Step& step = scratch_.steps[i];
    // A charge to an amount must not fall behind the close of its claim.
    if (step.route == 0 || step.session().is(Session::kLinked | Session::kShares)) return;
    if (due_ns(submitted_ns) - margin_ns(shard_) < shard_.state->now_ns) return;
    const uint16_t weight = weight_of(step.session().space);
    if (weight > 0 && Team::add(state_.weight, uint32_t{weight}) + weight > kWeightMax)
      return unweigh(weight);

    AGENTGPU_ASSERT(!step.session().is(Session::kHasWaiter));
    const WaitingSlot waiting_slot = waiting_slot_at(scratch_.windows[step.window].port, position);
    const uint32_t place = position % limits::kInputSlots;
    WaitingRing& waiting_ring = *ring_of(waiting_slot);
    waiting_ring.waiters[place] = {submitted_ns, step.ref, step.route, weight};
    for (uint32_t k = 0; k < scratch_.slots[i].slots; ++k)
      waiting_ring.slots[place + k] = scratch_.slots[i + k];
    Team::add(waiting_ring.waiting.word_of(position), shm::SlotSet::bit_of(position));
    step.session().set(Session::kHasWaiter);
    extras_at(shard_, step.ref).links.next = waiting_slot;

    Ledger<Team>(shard_).add(shm::kWaiting, 1);
    const bool fills = Team::add(tables_.waiting[step.route], 1U) + 1 == shard_.policy.max_batch;
    if (fills && shard_.policy.kind == shm::Policy::Kind::kCohort) {
      next_in<Team>(tables_.full_routes, state_.full_count) = step.route;
    }
    step.kind = Step::Kind::kSkip;
    step.outcome = Outcome::kNotRun;
    step.route = 0;
  }

  // For a step whose session is found. A waiting event takes its place, and the step is its own successor.
  AGENTGPU_LANE void take_waiting(uint32_t i) const {
    Step& step = scratch_.steps[i];
    Session& session = step.session();
    if (!session.is(Session::kHasWaiter)) return;
    session.clear(Session::kHasWaiter);
    const WaitingSlot waiting_slot = extras_at(shard_, step.ref).links.next;
    if (!take(waiting_slot, step.ref)) return;

    if (step.kind != Step::Kind::kRelease) {
      scratch_.displaced[i] = step;
      step.successor = static_cast<uint16_t>(i);
      Team::set(shard_.state->is_chained, 1U);
    }
    tables_.submitted_ns[i] = waiter_at(waiting_slot).submitted_ns;
    step.kind = Step::Kind::kEvent;
    step.input = &ring_of(waiting_slot)->slots[waiting_slot % limits::kInputSlots];
    step.sender = &shard_.ports[waiting_slot / limits::kInputSlots];
    step.window = kTimerWindow;
  }

  // The position of the first waiting event from `position` on, or else of the port's next input.
  [[nodiscard]] AGENTGPU_LANE uint32_t next_waiter(uint32_t number, uint32_t position) const {
    const shm::SlotSet& waiting = shard_.attachments[number].waiting_ring->waiting;
    const uint32_t end = shard_.ports[number].input_head;
    for (uint32_t skipped = 0; skipped < end - position; skipped += 64 - (position + skipped) % 64) {
      const uint64_t bits = waiting.bits_from(position + skipped);
      if (bits != 0) return position + arithmetic::min(skipped + Team::lowest_bit(bits), end - position);
    }
    return end;
  }

  // A section: `visit(waiting_slot, waiter)` for every waiting event.
  template <typename Visit>
  AGENTGPU_LANE void each_waiter(Team& team, Visit visit) const {
    team.each(shard_.polled_count * shm::SlotSet::kWords, [&](uint32_t i) {
      const uint32_t number = shard_.polled[i / shm::SlotSet::kWords];
      if (shard_.ports[number].span == 0) return;
      const WaitingRing& waiting_ring = *shard_.attachments[number].waiting_ring;
      const uint32_t word = i % shm::SlotSet::kWords;
      for (uint64_t bits = waiting_ring.waiting.words[word]; bits != 0; bits &= bits - 1) {
        const uint32_t place = 64 * word + Team::lowest_bit(bits);
        visit(waiting_slot_at(number, place), waiting_ring.waiters[place]);
      }
    });
  }

  // After a round: moves each ring's head up to its oldest waiting event, and finds the most urgent of those.
  AGENTGPU_LANE void settle(Team& team) const {
    team.one([&] { state_.urgency = 0; });
    team.each(shard_.polled_count, [&](uint32_t turn) {
      const uint32_t number = shard_.polled[turn];
      Port& port = shard_.ports[number];
      if (port.span == 0) return;
      const uint32_t oldest = next_waiter(number, port.freed_head());
      if (oldest != port.freed_head()) mark_pending<Team>(shard_, port);
      port.span = static_cast<uint16_t>(port.input_head - oldest);
      if (port.span == 0) return;
      const int64_t own_ns = due_ns(waiter_at(waiting_slot_at(number, oldest)).submitted_ns);
      const int64_t forced_ns = is_forced(port, oldest) ? shard_.state->now_ns + margin_ns(shard_) : kNever;
      WaitingRing& waiting_ring = *shard_.attachments[number].waiting_ring;
      Team::raise(state_.urgency, waiting_ring.urgency = urgency(arithmetic::min(own_ns, forced_ns)));
    });
  }

  // After a client was removed with events still waiting. They count as refused.
  AGENTGPU_LANE void count_anew(Team& team) const {
    const Ledger<Team> ledger(shard_);
    team.each(limits::kRoutes, [&](uint32_t route) { tables_.waiting[route] = 0; });
    team.one([&] {
      state_.ledger[shm::kRefusedEvent] += state_.ledger[shm::kWaiting];
      state_.ledger[shm::kWaiting] = state_.has_lost_ring = state_.weight = 0;
    });
    each_waiter(team, [&](WaitingSlot, const Waiter& waiter) {
      Team::add(tables_.waiting[waiter.route], 1U);
      Team::add(state_.weight, uint32_t{waiter.weight});
      ledger.add(shm::kRefusedEvent, -1);
      ledger.add(shm::kWaiting, 1);
    });
    settle(team);  // No head moves, so it addresses no port, which only a round may.
  }

 private:
  [[nodiscard]] AGENTGPU_LANE uint16_t weight_of(Space space) const {
    const uint32_t work = shard_.tables.spaces[space].step_work;
    return static_cast<uint16_t>(work <= kUsualWork ? 0 : arithmetic::min(work / kUsualWork, kWeightMax) + 1);
  }
  AGENTGPU_LANE void unweigh(uint32_t weight) const {
    if (weight > 0) Team::add(state_.weight, 0U - weight);
  }

  // False if the session's event has gone with its client.
  [[nodiscard]] AGENTGPU_LANE bool take(WaitingSlot waiting_slot, Ref ref) const {
    WaitingRing* const waiting_ring = ring_of(waiting_slot);
    const uint64_t bit = shm::SlotSet::bit_of(waiting_slot);
    if (waiting_ring == nullptr || (Team::get(waiting_ring->waiting.word_of(waiting_slot)) & bit) == 0)
      return false;
    if (waiter_at(waiting_slot).ref != ref) return false;
    Team::add(waiting_ring->waiting.word_of(waiting_slot), -bit);
    Team::add(tables_.waiting[waiter_at(waiting_slot).route], ~0U);
    unweigh(waiter_at(waiting_slot).weight);
    Ledger<Team>(shard_).add(shm::kWaiting, -1);
    return true;
  }

  const Shard& shard_;
  CohortTables& tables_;
  CohortState& state_;
  Scratch& scratch_;
};

}  // namespace agentgpu::device

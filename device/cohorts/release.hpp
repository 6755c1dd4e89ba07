// Decides which waiting events run, and when.
//
// When the oldest event comes due, all waiting events of its route run with it, if there are at least
// `min_batch` of them. Otherwise it runs alone, and the others go on waiting. Under the `window` policy, a
// whole window comes due at once. Under `cohort`, a route also runs as soon as it has the largest allowed
// cohort.
#pragma once

#include "device/cohorts/waiting_events.hpp"

namespace agentgpu::device {

template <typename Team>
class Release {
 public:
  AGENTGPU_LANE Release(Team& team, const Shard& shard)
      : team_(team), shard_(shard), tables_(*shard.cohorts), state_(shard.state->cohorts), waiting_(shard) {}

  [[nodiscard]] static AGENTGPU_LANE bool is_in_progress(const CohortState& state) {
    return state.started_count < state.released_count;
  }

  [[nodiscard]] static AGENTGPU_LANE int64_t next_ns(const Shard& shard) {
    const CohortState& state = shard.state->cohorts;
    if (is_in_progress(state) || state.full_count > 0) return shard.state->now_ns;
    return state.urgency == 0 ? kNever : due_of(state.urgency) - margin_ns(shard);
  }

  // Lists this round's steps as the first wave, and returns how many. With none, the round admits
  // inputs.
  AGENTGPU_LANE uint32_t start(uint32_t windows) {
    if (!team_.agree([&] { return is_in_progress(state_); })) {
      team_.one([&] { state_.released_count = state_.started_count = state_.cohort_size = 0; });
      if (team_.agree([&] { return next_ns(shard_) > now_ns(); })) return 0;
      choose(windows);
    }
    const uint32_t count = team_.agree([&] {
      return arithmetic::min(state_.released_count - state_.started_count, uint32_t{Team::kSteps});
    });
    team_.each(count, [&](uint32_t i) { start_step(i, tables_.released[state_.started_count + i]); });
    team_.one([&] { state_.started_count += count; });
    return count;
  }

 private:
  static constexpr int kAgeBits = 16;
  // An overrun at most doubles the margin, and a release on time gives back this part of what it spared.
  static constexpr int64_t kMarginDecay = 1024;

  [[nodiscard]] AGENTGPU_LANE int64_t now_ns() const { return shard_.state->now_ns; }
  [[nodiscard]] AGENTGPU_LANE int64_t horizon_ns() const { return now_ns() + margin_ns(shard_); }

  AGENTGPU_LANE void choose(uint32_t windows) {
    const bool is_due = is_oldest_due(windows);
    const uint32_t route = is_due ? oldest_route() : full_route();
    if (route == 0) return;
    if (team_.agree([&] { return tables_.waiting[route] >= shard_.policy.min_batch; })) {
      release_cohort(route);
    } else {
      release_fallbacks();
    }
    team_.one([&] {
      state_.released_ns = now_ns();
      if (is_due && shard_.virtual_now_ns < 0) adapt_margin();
    });
  }

  // A virtual clock stands on the very moment. Inputs of that moment are in time to join, so they go first.
  AGENTGPU_LANE bool is_oldest_due(uint32_t windows) {
    const int64_t overdue_ns = team_.agree([&] { return horizon_ns() - due_of(state_.urgency); });
    if (overdue_ns != 0) return overdue_ns > 0;
    const auto wanted_slots = [&](uint32_t w) { return shard_.scratch->windows[w].wanted_slots; };
    return team_.scan(windows, wanted_slots, [](uint32_t, uint32_t, uint32_t) {}) == 0;
  }

  AGENTGPU_LANE uint32_t oldest_route() {
    team_.each(shard_.polled_count, [&](uint32_t turn) {
      const uint32_t number = shard_.polled[turn];
      const Port& port = shard_.ports[number];
      if (port.span == 0 || shard_.attachments[number].waiting_ring->urgency != state_.urgency) return;
      Team::set(state_.oldest_route,
                uint32_t{waiting_.waiter_at(waiting_slot_at(number, port.freed_head())).route});
    });
    return team_.agree([&] { return state_.oldest_route; });
  }

  // 0 if there is none.
  AGENTGPU_LANE uint32_t full_route() {
    const auto last = [&] { return state_.full_count > 0 ? tables_.full_routes[state_.full_count - 1] : 0U; };
    team_.one([&] {
      while (last() != 0 && tables_.waiting[last()] < shard_.policy.max_batch) --state_.full_count;
    });
    return team_.agree(last);
  }

  // No more will join a window, so one that is too large is split evenly.
  [[nodiscard]] AGENTGPU_LANE uint32_t cohort_size(uint32_t waiting) const {
    const shm::Policy& policy = shard_.policy;
    const uint32_t part = waiting / ((waiting + policy.max_batch - 1) / policy.max_batch);
    const bool splits = policy.kind == shm::Policy::Kind::kWindow && part >= policy.min_batch;
    return splits ? part : arithmetic::min(waiting, policy.max_batch);
  }

  AGENTGPU_LANE void release_cohort(uint32_t route) {
    const uint32_t size = team_.agree([&] { return cohort_size(tables_.waiting[route]); });
    const uint32_t count = gather(route);
    // Earliest deadlines first: the greatest age that `size` of them have reached, bit by bit.
    uint32_t cut = 0;
    for (uint32_t bit = count > size ? 1 << (kAgeBits - 1) : 0; bit > 0; bit /= 2) {
      const auto is_as_old = [&](uint32_t i) { return tables_.ages[i] >= cut + bit ? 1U : 0U; };
      if (team_.scan(count, is_as_old, [](uint32_t, uint32_t, uint32_t) {}) >= size) cut += bit;
    }
    uint32_t taken = 0;
    for (uint32_t pass = 0; pass < 2; ++pass) {
      taken += team_.scan(
          count,
          [&](uint32_t i) { return (pass == 0 ? tables_.ages[i] > cut : tables_.ages[i] == cut) ? 1U : 0U; },
          [&](uint32_t i, uint32_t before, uint32_t is_taken) {
            if (is_taken != 0 && taken + before < size)
              tables_.released[taken + before] = tables_.gathered[i];
          });
    }
    team_.one([&] {
      state_.released_count = state_.cohort_size = size;
      state_.is_cohort_counted = state_.gathered_count = 0;
    });
  }

  // Lists a route's waiting events, with their ages in up to 65,536ths of the deadline.
  AGENTGPU_LANE uint32_t gather(uint32_t route) {
    const int64_t deadline_ns = shard_.policy.deadline_ns;
    int shift = 0;
    while (deadline_ns >> shift >= 1 << kAgeBits) ++shift;
    waiting_.each_waiter(team_, [&](WaitingSlot waiting_slot, const Waiter& waiter) {
      if (waiter.route != route) return;
      const uint32_t i = Team::add(state_.gathered_count, 1U);
      if (i >= CohortTables::kGatheredMax) return;
      tables_.gathered[i] = waiting_slot;
      const int64_t age_ns = arithmetic::min(now_ns() - waiter.submitted_ns, deadline_ns);
      tables_.ages[i] = static_cast<uint16_t>(age_ns >> shift);
    });
    return team_.agree(
        [&] { return arithmetic::min(state_.gathered_count, uint32_t{CohortTables::kGatheredMax}); });
  }

  // Each client's due events, up to the first that has a cohort.
  AGENTGPU_LANE void release_fallbacks() {
    team_.each(shard_.polled_count, [&](uint32_t turn) {
      const uint32_t number = shard_.polled[turn];
      const Port& port = shard_.ports[number];
      // With more due than a round takes, keeping to the oldest millisecond starves nobody.
      const int64_t until_ns = arithmetic::min(horizon_ns(), due_of(state_.urgency) + kNsPerMs);
      for (uint32_t at = port.freed_head(); at != port.input_head;
           at = waiting_.next_waiter(number, at + 1)) {
        const Waiter& waiter = waiting_.waiter_at(waiting_slot_at(number, at));
        if (!WaitingEvents<Team>::is_forced(port, at) && waiting_.due_ns(waiter.submitted_ns) > until_ns)
          return;
        if (tables_.waiting[waiter.route] >= shard_.policy.min_batch) return;
        const uint32_t i = Team::add(state_.released_count, 1U);
        if (i >= Team::kSteps) return;
        tables_.released[i] = waiting_slot_at(number, at);
      }
    });
    team_.one(
        [&] { state_.released_count = arithmetic::min(state_.released_count, uint32_t{Team::kSteps}); });
  }

  // The margin covers what passes between a release's time and its start: the rest of the round in
  // progress, the releases ahead of it, or waking up.
  AGENTGPU_LANE void adapt_margin() {
    int64_t& margin_ns = state_.margin_ns;
    const int64_t planned_ns = due_of(state_.urgency) - margin_ns;
    const int64_t lag_ns = now_ns() - planned_ns;
    if (planned_ns <= state_.overran_ns) return;  // One stall counts once.
    if (lag_ns > margin_ns) {
      margin_ns = arithmetic::min(arithmetic::min(lag_ns, 2 * margin_ns + 1), shard_.policy.deadline_ns / 2);
      state_.overran_ns = now_ns();
    } else {
      margin_ns -= (margin_ns - arithmetic::max(lag_ns, least_margin_ns(shard_.policy))) / kMarginDecay;
    }
  }

  // Like a timer, it has only a key. `WaitingEvents::take_waiting` does the rest.
  AGENTGPU_LANE void start_step(uint32_t i, WaitingSlot waiting_slot) {
    const shm::Key key = key_of(waiting_.ring_of(waiting_slot)->slots[waiting_slot % limits::kInputSlots]);
    Scratch& scratch = *shard_.scratch;
    scratch.slots[i] = input_with(key);
    mark<Mark::kRelease>();
    scratch.waves[i] = static_cast<uint16_t>(i);
    const Space space = shard_.ports[waiting_slot / limits::kInputSlots].space;
    SessionTable<Team>(shard_).start_step(i, Step::Kind::kRelease, {kTimerWindow, space, shard_.ports});
  }

  Team& team_;
  const Shard& shard_;
  CohortTables& tables_;
  CohortState& state_;
  WaitingEvents<Team> waiting_;
};

}  // namespace agentgpu::device

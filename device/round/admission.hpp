// From the rings to a round's steps: poll, share out, copy, validate the copy, order by session.
#pragma once

#include "device/cuda/input_prefetch.hpp"
#include "device/queues/queues.hpp"
#include "device/round/input.hpp"
#include "device/sessions/session_lists.hpp"

namespace agentgpu::device {

// Below this much room in a decision ring, the engine looks for more, and asks for it when it parks.
inline constexpr uint32_t kAmpleRoom = limits::kDecisionSlots / 2;
static_assert(kAmpleRoom / 2 >= shm::kInputSlotsMax * shm::kRoomPerInputSlot, "ample for any one input");

// With those that are kept for the events that wait.
constexpr uint32_t taken_slots(const Port& port) {
  return port.decision_tail - port.decision_head + port.span * shm::kRoomPerWaitingSlot;
}

// The ring's last slot is kept for `decision_flag::kOverflow`.
constexpr uint32_t known_room(const Port& port) {
  constexpr uint32_t kUsable = limits::kDecisionSlots - 1;
  return kUsable - arithmetic::min(taken_slots(port), kUsable);
}

template <typename Team>
class Admission {
 public:
  // Timers get up to half of a round, so the first window always has room for the longest input.
  static constexpr uint32_t kTimersMax = Team::kSteps / 2;
  static_assert(Team::kSteps - kTimersMax >= shm::kInputSlotsMax && Team::kSteps <= kStepsMax);

  AGENTGPU_LANE Admission(Team& team, const Shard& shard)
      : team_(team), shard_(shard), state_(*shard.state), scratch_(*shard.scratch) {}

  struct Demand {
    uint32_t windows;
    bool is_small;
  };

  // Gives a window to each port that has inputs or notices to move.
  AGENTGPU_LANE Demand poll() {
    const uint32_t ports = shard_.polled_count;
    const uint32_t first_turn = state_.first_turn & State::kTurnMask;
    if constexpr (TakesStrips<Team>) {
      if (ports >= Team::kManyPorts) {
        const auto active_ports = IdlePorts<Team>(shard_).active_ports(first_turn);
        return poll(static_cast<uint32_t>(active_ports.size()), [&](uint32_t i) { return active_ports[i]; });
      }
    }
    return poll(ports, [&](uint32_t i) {
      const uint32_t turn = first_turn + i;
      return shard_.polled[turn < ports ? turn : turn - ports];
    });
  }

  // For `TimerTree::collect`. A timer goes through the round as an input with only a key.
  AGENTGPU_LANE bool admit_timer(const Session& session) {
    const uint32_t work = shard_.tables.spaces[session.space].step_work;
    if (work > kUsualWork && Team::add(state_.timer_work, work) >= kRoundWork) return false;
    const uint32_t i = Team::add(state_.timer_count, 1U);
    if (i >= kTimersMax) return false;
    scratch_.slots[i].words[0] = session.key.low;
    scratch_.slots[i].words[1] = session.key.high;
    SessionTable<Team>(shard_).start_step(i, Step::Kind::kTimer, {kTimerWindow, session.space, shard_.ports});
    return true;
  }

  // Makes steps of a fair share of each window, after the timers'. Returns the number of all steps.
  AGENTGPU_LANE uint32_t admit_inputs(uint32_t windows, uint32_t timers) {
    const uint32_t inputs = share_out(windows, timers);
    if constexpr (TakesStrips<Team>) {
      team_.each(windows, [&](uint32_t w) { admit_window(w); });
    } else {
      admit_side_by_side(windows, timers, inputs);
    }
    if (shard_.step_work_max > kUsualWork) enforce_work_share(windows);
    return timers + inputs;
  }

  // Links each session's steps in order, and lists the first of each. Returns how many those are.
  //
  // A round takes at most kWaves inputs of one session. Its window ends at the next, which stays in
  // the ring: a flood costs each round a bounded time, and its own sender the rest.
  AGENTGPU_LANE uint32_t order(uint32_t steps) {
    team_.chain(
        steps, [&](uint32_t i) { return chain_key(i); },
        [&](uint32_t i, uint32_t rank, uint32_t previous) {
          Step& step = scratch_.steps[i];
          step.is_first = false;
          if (rank >= Team::kWaves && step.kind != Step::Kind::kTimer) {
            return Team::lower(scratch_.windows[step.window].end, i);
          }
          AGENTGPU_ASSERT(previous < i);
          scratch_.steps[previous].successor = static_cast<uint16_t>(i);
          Team::set(state_.is_chained, 1U);
        });
    return team_.scan(
        steps, [&](uint32_t i) { return scratch_.steps[i].is_first ? 1U : 0U; },
        [&](uint32_t i, uint32_t before, uint32_t is_first) {
          if (is_first != 0) scratch_.waves[0][before] = static_cast<uint16_t>(i);
        });
  }

  // Moves past the slots that were admitted. With lobbies, `WaitingEvents::settle` says which of them are
  // free.
  AGENTGPU_LANE void commit(uint32_t windows) {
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
  static constexpr uint32_t kFewPorts = 8;
  // One scan counts both the busy ports and, in these units, their first few slots.
  static constexpr uint32_t kSlotWanted = 2 * limits::kClients;
  static_assert(uint64_t{limits::kClients} * ((kFewSteps + 1) * kSlotWanted + 1) <= UINT32_MAX);

  [[nodiscard]] AGENTGPU_LANE SessionTable<Team>::Origin origin_of(uint32_t w) const {
    return {w, scratch_.windows[w].space, &shard_.ports[scratch_.windows[w].port]};
  }

  AGENTGPU_RARE void admit_window(uint32_t w) {
    Window& window = scratch_.windows[w];
    const auto origin = origin_of(w);
    auto& ring = origin.sender->segment->inputs;
    const uint32_t head = origin.sender->input_head;
    const uint32_t first = window.first;
    const uint32_t size = window.copied_end - first;
    shm::InputSlot* const copies = scratch_.slots.data() + first;
    for (uint32_t k = 0; k < size; ++k) Team::copy_in(copies[k], ring.at(head + k));

    const SessionTable<Team> table(shard_);
    const SessionPrefetcher<Team> prefetcher(shard_);
    uint32_t i = first;
    for (const Hint& hint : prefetcher.take_hints(window.port, size)) {
      table.start_step(i, classify(i, window), origin, hint);
      ++i;
    }
    for (; i < first + size; ++i) table.start_step(i, classify(i, window), origin);
    prefetcher.look_ahead(window.port, size);
  }

  AGENTGPU_LANE void admit_side_by_side(uint32_t windows, uint32_t timers, uint32_t inputs) {
    const InputPrefetcher<Team> prefetcher(shard_);
    team_.copy(inputs, scratch_.slots.data() + timers, [&](uint32_t input) {
      const Window& window = scratch_.windows[window_of(timers + input, windows)];
      return prefetcher.source(window, timers + input - window.first);
    });
    team_.each(inputs, [&](uint32_t input) {
      const uint32_t i = timers + input;
      const uint32_t w = window_of(i, windows);
      SessionTable<Team>(shard_).start_step(i, classify(i, scratch_.windows[w]), origin_of(w));
      prefetcher.plan(scratch_.windows[w], i);
      if (input == 0) state_.step_count = timers + inputs;
    });
  }

  template <typename PortAt>
  AGENTGPU_LANE Demand poll(uint32_t ports, PortAt port_at) {
    // On a GPU the control words get a warp of their own, so that all the reads share one trip.
    const uint32_t control = TakesStrips<Team> ? ports : (ports + kFewSteps - 1) / kFewSteps * kFewSteps;
    const uint32_t sum = team_.scan(
        control + 1,
        [&](uint32_t i) {
          if (i >= ports) return i == control ? poll_control() : 0;
          return poll_port(port_at(i));
        },
        [&](uint32_t i, uint32_t before, uint32_t busy) {
          if (busy == 0) return;
          Window& window = scratch_.windows[before % kSlotWanted];
          window.port = port_at(i);
          window.space = shard_.ports[window.port].space;
          window.wanted_slots = shard_.ports[window.port].wanted_slots;
        });
    return {sum % kSlotWanted, sum / kSlotWanted <= kFewSteps};
  }

  // A GPU waits for a read where its result is first used, so all are made before any is stored.
  AGENTGPU_LANE uint32_t poll_control() {
    const uint32_t orders = Team::peek(shard_.control->orders);
    const int64_t host_ns = Team::peek(shard_.control->host_ns);
    ChangeLogWriter<Team>(shard_).poll();
    state_.orders = static_cast<uint8_t>(orders);
    state_.host_ns = host_ns;
    return 0;
  }

  AGENTGPU_LANE uint32_t poll_port(uint32_t number) {
    Port& port = shard_.ports[number];
    if (port.handle == 0) return 0;
    // These two travel along with the tail. With many ports, their slots would crowd the cache.
    if (shard_.polled_count <= kFewPorts) Team::prefetch(&port.segment->inputs.at(port.input_head));
    const uint32_t has_left = port.span > 0 ? Team::peek(port.segment->has_left) : 0;
    // Pairs with the release in `Channel::submit`: the slots are written before we copy them.
    const uint32_t unread =
        Team::acquire_change(port.segment->inputs.tail, port.input_head) - port.input_head;
    const bool stays_idle = unread == 0 && is_idle(number);
    if constexpr (TakesStrips<Team>)
      stays_idle ? IdlePorts<Team>(shard_).mark_idle(port) : IdlePorts<Team>(shard_).mark_active(port);
    return stays_idle ? 0 : measure_demand(number, unread, has_left != 0);
  }

  // Whether `measure_demand` would change nothing, and find nothing to do.
  [[nodiscard]] AGENTGPU_LANE bool is_idle(uint32_t number) const {
    const Port& port = shard_.ports[number];
    const auto room = static_cast<int32_t>(known_room(port));
    return (port.input_slots | port.span | port.capacity) == 0 && port.spare_slots == room &&
           room >= int32_t{kAmpleRoom} && SessionLists<Team>(shard_).first(number) == kNoRef;
  }

  AGENTGPU_RARE uint32_t measure_demand(uint32_t number, uint32_t unread, bool has_left) {
    Port& port = shard_.ports[number];
    if constexpr (TakesStrips<Team>) {
      if (unread == 1) SessionPrefetcher<Team>(shard_).prefetch_first(port);
    }
    if (unread > limits::kInputSlots - port.span) return drop(port, shm::Closure::kBadInputTail);
    port.input_slots = static_cast<uint16_t>(unread);
    port.has_left = has_left;
    if (known_room(port) < kAmpleRoom && !refresh_room(port))
      return drop(port, shm::Closure::kBadDecisionHead);
    const uint32_t room = known_room(port);
    if (port.spare_slots <= 0) [[unlikely]]
      scratch_.overflows[number] = taken_slots(port) >= limits::kDecisionSlots ? 1 : 0;
    port.spare_slots = static_cast<int32_t>(room);
    const bool has_notices =
        SessionLists<Team>(shard_).first(number) != kNoRef || Queues<Team>(shard_).has_work_for(port);
    // Waiting notices keep half of the room, or a steady sender would never hear them.
    port.wanted_slots = arithmetic::min(unread, room / (has_notices ? 2 : 1) / shm::kRoomPerInputSlot);
    // A window that can't move would take its share of the round from one that can.
    if (port.wanted_slots < arithmetic::min<uint32_t>(port.next_input_slots, port.input_slots))
      port.wanted_slots = 0;
    const bool can_notify = has_notices && room >= shm::kDecisionSlotsMax;
    if (port.wanted_slots == 0 && !can_notify && !port.has_left) return 0;
    return 1 + arithmetic::min(port.wanted_slots, kFewSteps + 1) * kSlotWanted;
  }

  static AGENTGPU_LANE bool refresh_room(Port& port) {
    // Pairs with the release in `Channel::poll`: the client has read what we may now overwrite.
    const uint32_t head = Team::acquire(port.segment->decisions.head);
    if (port.decision_tail - head > port.decision_tail - port.decision_head) return false;
    port.decision_head = head;
    return true;
  }

  // A ring whose indexes are rubbish has no next record to refuse, so its client is told and dropped.
  AGENTGPU_LANE uint32_t drop(Port& port, shm::Closure cause) {
    port.handle = 0;
    // Pairs with the acquire in `Channel::closure`.
    Team::release(port.segment->closure, static_cast<uint32_t>(cause));
    Team::poke(shard_.control->news[&port - shard_.ports], port.published_tail + 1);
    Team::set(state_.made_progress, 1U);
    return 0;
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
          window.wanted_slots =
              arithmetic::min(window.wanted_slots, arithmetic::max(kRoundWork / work_of(w) / windows, least));
          return arithmetic::min(window.wanted_slots * work_of(w), uint32_t{kRoundWork});
        },
        [&](uint32_t w, uint32_t before, uint32_t work) {
          if (work > 0 && before > 0 && before + work > kRoundWork) scratch_.windows[w].wanted_slots = 0;
        });
  }

  // A ration that was stretched for a long input buys only one, even if its client has since rewritten it.
  AGENTGPU_RARE void enforce_work_share(uint32_t windows) {
    team_.each(windows, [&](uint32_t w) {
      Window& window = scratch_.windows[w];
      const bool is_rationed = shard_.tables.spaces[window.space].step_work > kUsualWork;
      if (!is_rationed || shard_.ports[window.port].next_input_slots == 0 || window.end == window.first)
        return;
      const bool is_whole = scratch_.steps[window.first].kind != Step::Kind::kMalformed;
      window.end = window.first + (is_whole ? scratch_.slots[window.first].slots : 1);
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
    return slot.kind >= shm::InputKind::kOpen && slot.kind <= shm::InputKind::kWatch && slot.slots >= 1 &&
           slot.slots <= shm::kInputSlotsMax;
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
    static_assert(static_cast<int>(Step::Kind::kWatch) == static_cast<int>(shm::InputKind::kWatch));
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

  // Two sessions that share these bits only take turns. Steps without a session get a key each.
  [[nodiscard]] AGENTGPU_LANE uint32_t chain_key(uint32_t i) const {
    const Step& step = scratch_.steps[i];
    if (step.kind == Step::Kind::kSkip || step.kind == Step::Kind::kMalformed)
      return 1U << (kChainKeyBits - 1) | i;
    return static_cast<uint32_t>(step.hash >> (64 - (kChainKeyBits - 1)));
  }

  Team& team_;
  const Shard& shard_;
  State& state_;
  Scratch& scratch_;
};

}  // namespace agentgpu::device

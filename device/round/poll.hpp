// The first phase of a round: finds the ports that have inputs to take or notices to get.
#pragma once

#include "device/queues/queues.hpp"
#include "device/sessions/session_lists.hpp"

namespace agentgpu::device {

struct Demand {
  uint32_t windows;  // One for each busy port.
  bool is_small;     // They want no more than kFewSteps slots together.
};

template <typename Team>
class Poll {
 public:
  AGENTGPU_LANE Poll(Team& team, const Shard& shard)
      : team_(team), shard_(shard), state_(*shard.state), scratch_(*shard.scratch) {}

  // Gives a window to each port that has inputs or notices to move.
  AGENTGPU_LANE Demand run() {
    const uint32_t ports = shard_.polled_count;
    const uint32_t first_turn = state_.first_turn & State::kTurnMask;
    if constexpr (TakesStrips<Team>) {
      if (ports >= Team::kManyPorts) {
        const auto active_ports = IdlePorts<Team>(shard_).active_ports(first_turn);
        return poll_each(static_cast<uint32_t>(active_ports.size()),
                         [&](uint32_t i) { return active_ports[i]; });
      }
    }
    return poll_each(ports, [&](uint32_t i) {
      const uint32_t turn = first_turn + i;
      return shard_.polled[turn < ports ? turn : turn - ports];
    });
  }

 private:
  static constexpr uint32_t kFewPorts = 8;
  // One scan counts both the busy ports and, in these units, their first few slots.
  static constexpr uint32_t kSlotWanted = 2 * limits::kClients;
  static_assert(uint64_t{limits::kClients} * ((kFewSteps + 1) * kSlotWanted + 1) <= UINT32_MAX);

  template <typename PortAt>
  AGENTGPU_LANE Demand poll_each(uint32_t ports, PortAt port_at) {
    team_.aside([&] { poll_control(); });  // On a GPU, all the reads then share one trip.
    const uint32_t sum = team_.scan(
        ports, [&](uint32_t i) { return poll_port(port_at(i)); },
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
  AGENTGPU_LANE void poll_control() {
    const uint32_t commands = Team::peek(shard_.control->commands);
    const int64_t host_ns = Team::peek(shard_.control->host_ns);
    ChangeLogWriter<Team>(shard_).poll();
    state_.commands = static_cast<uint8_t>(commands);
    state_.host_ns = host_ns;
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

  Team& team_;
  const Shard& shard_;
  State& state_;
  Scratch& scratch_;
};

}  // namespace agentgpu::device

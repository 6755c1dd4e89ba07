// Tells each client whether the team is about to park. A client that sees its flag must ring the doorbell.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

template <typename Team>
class ParkedFlags {
 public:
  AGENTGPU_LANE ParkedFlags(Team& team, const Shard& shard)
      : team_(team), shard_(shard), state_(*shard.state) {}

  // After this the team makes one more round, and leaves only if that finds nothing.
  AGENTGPU_LANE void raise() {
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

  AGENTGPU_LANE void lower() {
    team_.each(shard_.polled_count,
               [&](uint32_t turn) { Team::poke(shard_.ports[shard_.polled[turn]].segment->parked, 0U); });
  }

 private:
  Team& team_;
  const Shard& shard_;
  State& state_;
};

}  // namespace agentgpu::device

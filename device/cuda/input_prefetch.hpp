// For a team of many lanes: copies the next round's inputs while this round is being published, since either
// waits for the host. It takes only slots that the last poll found published.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

template <typename Team>
class InputPrefetcher {
 public:
  AGENTGPU_LANE explicit InputPrefetcher(const Shard& shard)
      : shard_(shard), state_(*shard.state), ahead_(shard.scratch->copies) {}

  // Where the k-th of a window's slots is to be had.
  [[nodiscard]] AGENTGPU_LANE const shm::InputSlot* source(const Window& window, uint32_t k) const {
    const Port& port = shard_.ports[window.port];
    const auto& [round, range] = ahead_.by_port[window.port];
    const bool is_here = round == state_.copied_round && range.position == port.input_head && k < range.count;
    if (is_here) mark<Mark::kReadAhead>();
    return is_here ? &ahead_.slots[range.first + k] : &port.segment->inputs.at(port.input_head + k);
  }

  // For each of the round's steps, once all are copied. The next round will likely take as many of a port's
  // slots as this one, so each step has the slot fetched that will take its place.
  AGENTGPU_LANE void plan(const Window& window, uint32_t i) const {
    const Port& port = shard_.ports[window.port];
    const uint32_t taken = window.copied_end - window.first;
    const uint32_t position = port.input_head + taken;
    const uint32_t count = shard_.tuning.read_ahead ? arithmetic::min(taken, port.input_slots - taken) : 0;
    const uint32_t k = i - window.first;
    ahead_.sources[i] = k < count ? &port.segment->inputs.at(position + k) : nullptr;
    if (k > 0) return;
    // Also an empty one, or the last would match again when the ring's index has wrapped.
    ahead_.by_port[window.port] = {state_.round,
                                   {position, static_cast<uint16_t>(i), static_cast<uint16_t>(count)}};
    if (count > 0) Team::set(state_.copied_round, state_.round);
  }

  // Every round that plans must call it, before its last section.
  AGENTGPU_LANE void copy(Team& team) const {
    if (state_.copied_round != state_.round) return;
    const uint32_t first = shard_.scratch->windows[0].first;
    team.copy_aside(state_.step_count - first, &ahead_.slots[first],
                    [&](uint32_t i) { return ahead_.sources[first + i]; });
  }

 private:
  const Shard& shard_;
  State& state_;
  EarlyCopies& ahead_;
};

}  // namespace agentgpu::device

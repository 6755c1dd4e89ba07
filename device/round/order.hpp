// The third phase of a round: puts each session's steps in order, so that no two of them run side by side.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

template <typename Team>
class Order {
 public:
  AGENTGPU_LANE Order(Team& team, const Shard& shard)
      : team_(team), state_(*shard.state), scratch_(*shard.scratch) {}

  // Links each session's steps in order, and lists the first of each. Returns how many those are.
  //
  // A round takes at most kWaves inputs of one session. Its window ends at the next, which stays in
  // the ring: a flood costs each round a bounded time, and its own sender the rest.
  template <typename Steps>
  AGENTGPU_LANE uint32_t run(Steps steps) {
    const auto count = static_cast<uint32_t>(steps.size());
    team_.chain(
        count, [&](uint32_t k) { return chain_key(steps[k]); },
        [&](uint32_t k, uint32_t rank) {
          Step& step = scratch_.steps[steps[k]];
          step.is_first = false;
          if (rank < Team::kWaves || step.window == kTimerWindow) return true;
          Team::lower(scratch_.windows[step.window].end, uint32_t{steps[k]});
          return false;
        },
        [&](uint32_t k, uint32_t previous) {
          AGENTGPU_ASSERT(steps[previous] < steps[k]);
          scratch_.steps[steps[previous]].successor = static_cast<uint16_t>(steps[k]);
          Team::set(state_.is_chained, 1U);
        });
    return team_.scan(
        count, [&](uint32_t k) { return scratch_.steps[steps[k]].is_first ? 1U : 0U; },
        [&](uint32_t k, uint32_t before, uint32_t is_first) {
          if (is_first != 0) scratch_.waves[before] = static_cast<uint16_t>(steps[k]);
        });
  }

 private:
  // Two sessions that share these bits only take turns.
  [[nodiscard]] AGENTGPU_LANE uint32_t chain_key(uint32_t i) const {
    const Step& step = scratch_.steps[i];
    if (step.kind == Step::Kind::kSkip || step.kind == Step::Kind::kMalformed) return kNoKey;
    return static_cast<uint32_t>(step.hash >> 33);
  }

  Team& team_;
  State& state_;
  Scratch& scratch_;
};

}  // namespace agentgpu::device

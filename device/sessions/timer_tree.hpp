// A wide tree over the session records, whose every node is no later than any timer below it.
//
// Arming lowers a few minima. Cancelling does nothing: the node comes due, finds no timer, and is
// corrected then. A node holds an `urgency`.
#pragma once

#include "device/sessions/session_table.hpp"

namespace agentgpu::device {

template <typename Team>
class TimerTree {
 public:
  AGENTGPU_LANE explicit TimerTree(const Shard& shard) : shard_(shard) {}

  [[nodiscard]] AGENTGPU_LANE int64_t earliest_ns() const {
    return due_of(shard_.timer_levels[shard_.timer_level_count - 1][0]);
  }

  AGENTGPU_LANE void prefetch_leaf(Ref ref) const {
    Team::prefetch(&shard_.timer_levels[0][ref >> kTimerFanOutBits]);
  }

  AGENTGPU_LANE void arm(Ref ref, int64_t due_ns) const {
    AGENTGPU_ASSERT(due_ns >= 0);
    for (uint32_t level = 0; level < shard_.timer_level_count; ++level) {
      ref >>= kTimerFanOutBits;
      if (!Team::raise(shard_.timer_levels[level][ref], urgency(due_ns))) return;
    }
  }

  // For a session whose due time was `covered_ns` as far as the tree knows, and is now `due_ns`.
  AGENTGPU_LANE void update(Ref ref, int64_t covered_ns, int64_t due_ns) const {
    if (TakesStrips<Team> && due_ns >= covered_ns && due_ns != kNever) [[likely]]
      return;  // A timer that only moves later changes neither the tree nor the count.
    if (due_ns < covered_ns) arm(ref, due_ns);
    Census<Team>(shard_).count_timer(covered_ns, due_ns);
  }

  // Offers `take` the due sessions under some of the earliest leaves. It must arm again those it accepts.
  template <typename Take>
  AGENTGPU_LANE void collect(Team& team, Take take) const {
    // Under overload, keeping to the oldest millisecond starves nobody.
    const int64_t oldest_ns = team.agree([&] { return earliest_ns(); });
    const int64_t now_ns = team.agree([&] { return shard_.state->now_ns; });
    descend(team, urgency(arithmetic::min(now_ns, arithmetic::add(oldest_ns, kNsPerMs))));

    const auto& leaves = shard_.scratch->frontier[0];
    const uint32_t leaf_count = frontier_size(team, 0);
    const auto ref_at = [&](uint32_t i) {
      return leaves[i / kTimerFanOut] * kTimerFanOut + i % kTimerFanOut;
    };
    team.each(leaf_count, [&](uint32_t i) { shard_.timer_levels[0][leaves[i]] = 0; });
    team.pipeline(
        leaf_count * kTimerFanOut, [&](uint32_t i) { Team::prefetch(&session_at(shard_, ref_at(i)).state); },
        [&](uint32_t i) {
          const Session& session = session_at(shard_, ref_at(i));
          if (session.due_ns() <= now_ns && take(session)) return;
          Team::raise(shard_.timer_levels[0][leaves[i / kTimerFanOut]], urgency(session.due_ns()));
        });
    correct_ancestors(team);
  }

 private:
  static constexpr uint32_t kFrontier = Team::kSteps / 16;

  AGENTGPU_LANE uint32_t frontier_size(Team& team, uint32_t level) const {
    return team.agree([&] { return arithmetic::min(shard_.state->frontier_count[level], kFrontier); });
  }

  // Lists, level by level, nodes that are at least this urgent.
  AGENTGPU_LANE void descend(Team& team, uint64_t threshold) const {
    auto& frontier = shard_.scratch->frontier;
    auto& counts = shard_.state->frontier_count;
    const uint32_t root = shard_.timer_level_count - 1;
    team.one([&] {
      counts = {};
      counts[root] = 1;
      frontier[root][0] = 0;
    });
    for (uint32_t level = root; level > 0; --level) {
      team.each(frontier_size(team, level) * kTimerFanOut, [&](uint32_t i) {
        const uint32_t child = frontier[level][i / kTimerFanOut] * kTimerFanOut + i % kTimerFanOut;
        if (shard_.timer_levels[level - 1][child] < threshold) return;
        const uint32_t place = Team::add(counts[level - 1], 1U);
        if (place < kFrontier) frontier[level - 1][place] = child;
      });
    }
  }

  AGENTGPU_LANE void correct_ancestors(Team& team) const {
    for (uint32_t level = 1; level < shard_.timer_level_count; ++level) {
      team.each(frontier_size(team, level), [&](uint32_t i) {
        const uint32_t node = shard_.scratch->frontier[level][i];
        const uint64_t* children = shard_.timer_levels[level - 1] + size_t{node} * kTimerFanOut;
        uint64_t most = 0;
        for (uint32_t child = 0; child < kTimerFanOut; ++child) most = arithmetic::max(most, children[child]);
        shard_.timer_levels[level][node] = most;
      });
    }
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device

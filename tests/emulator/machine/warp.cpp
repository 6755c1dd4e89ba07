#include "tests/emulator/machine/warp.hpp"

#include <algorithm>

namespace agentgpu::emulator {
namespace {

constexpr uint32_t kLongTurn = 4096;  // A warp that spins lets the others run after it.
constexpr uint32_t kShortTurnMax = 64;
constexpr uint32_t kTurnsPerSplit = 16;

// Leaves the lowest address last.
void sort_and_join(std::vector<Group>& groups) {
  std::ranges::sort(groups, std::greater(), &Group::pc);
  size_t last = 0;
  for (size_t i = 1; i < groups.size(); ++i) {
    if (groups[i].pc == groups[last].pc) {
      groups[last].lanes |= groups[i].lanes;
    } else {
      groups[++last] = groups[i];
    }
  }
  groups.resize(last + 1);
}

}  // namespace

Turn Warp::next_turn(Schedule schedule, Machine& machine) {
  if (ready.size() > 1) sort_and_join(ready);
  const bool takes_any =
      schedule >= Schedule::kRandomBranches && ready.size() > 1 && machine.random_below(4) == 0;
  if (takes_any) std::swap(ready[machine.random_below(ready.size())], ready.back());

  Turn turn{ready.back(), UINT32_MAX, kLongTurn};
  ready.pop_back();
  if (!takes_any && !ready.empty()) turn.end_pc = ready.back().pc;
  if (schedule >= Schedule::kRandomWarps) turn.instructions = 1 + machine.random_below(kShortTurnMax);

  if (schedule >= Schedule::kRandomLanes && machine.random_below(kTurnsPerSplit) == 0) {
    const Lanes behind = turn.group.lanes & static_cast<Lanes>(machine.random());
    if (behind != 0 && behind != turn.group.lanes) {
      ready.push_back({behind, turn.group.pc});
      turn.group.lanes &= ~behind;
      turn.end_pc = UINT32_MAX;
    }
  }
  return turn;
}

}  // namespace agentgpu::emulator

// Parks several shards together. A launch can't be joined again, so a team that left alone would leave its
// sessions unserved for as long as any other is busy. So each only says that it is quiet, and none parks
// until the host commands it.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>
#include <utility>

#include "device/host/backend.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::device {

// From any host thread. Relaxed: a command publishes nothing else.
inline void give_command(std::span<Control> controls, Control::Command command, bool holds) {
  for (Control& control : controls) {
    const std::atomic_ref commands(control.commands);
    holds ? commands.fetch_or(command, std::memory_order_relaxed)
          : commands.fetch_and(~command, std::memory_order_relaxed);
  }
}

inline bool is_told_to_leave(std::span<const Control> controls) {
  return std::ranges::all_of(controls, [](const Control& control) {
    return (shm::load(control.commands, std::memory_order_relaxed) & Control::kLeave) != 0;
  });
}

// What it reads from running teams may be stale, which costs only a needless launch. It is exact once they
// have left.
class Parking {
 public:
  Parking(std::span<Control> controls, std::span<const shm::Counters> counters)
      : controls_(controls), counters_(counters) {}

  // Before a launch that is to last until all teams are quiet.
  void start() {
    give_command(controls_, Control::kPark, has_asked_ = false);
    for (Control& control : controls_) shm::store(control.is_quiet, 0U, std::memory_order_relaxed);
  }

  // Tells the teams to park. If that is before their launch, each makes two rounds.
  void ask() {
    has_worked();
    give_command(controls_, Control::kPark, has_asked_ = true);
  }

  void watch() {
    if (!has_asked_ && are_all_quiet()) ask();
  }

  [[nodiscard]] bool are_all_quiet() const {
    return std::ranges::all_of(controls_, [](const Control& control) {
      return shm::load(control.is_quiet, std::memory_order_relaxed) != 0;
    });
  }

  // Whether any team has done something since the last call, or since `ask`. If the teams have left, it may
  // have more to do, or have freed a worker's place for a shard that had already gone.
  bool has_worked() {
    uint64_t rounds = 0;
    for (const shm::Counters& shard : counters_)
      rounds += shm::load(shard.totals[shm::kRounds], std::memory_order_relaxed);
    return std::exchange(rounds_, rounds) != rounds;
  }

  [[nodiscard]] bool has_asked() const { return has_asked_; }

 private:
  std::span<Control> controls_;
  std::span<const shm::Counters> counters_;
  uint64_t rounds_ = 0;
  bool has_asked_ = false;
};

}  // namespace agentgpu::device

// Parks several shards together. A launch can't be joined again, so a team that left alone would leave its
// sessions unserved for as long as any other is busy. So none parks until the host commands it.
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

class Parking {
 public:
  Parking(std::span<Control> controls, std::span<const shm::Counters> counters, int64_t park_after_ns)
      : controls_(controls), counters_(counters), park_after_ns_(park_after_ns) {}

  void start(int64_t now_ns) {
    give_command(controls_, Control::kPark, has_asked_ = false);
    launched_ns_ = now_ns;
  }

  // Tells the teams to park once each has reported that it found nothing to do for `park_after_ns`.
  void watch(int64_t now_ns) {
    if (has_asked_) return;
    int64_t reported_ns = kNever;
    for (const shm::Counters& shard : counters_)
      reported_ns = std::min(reported_ns, static_cast<int64_t>(total(shard, shm::kLastRoundNs)));
    if (!has_worked(now_ns) && reported_ns >= launched_ns_ && reported_ns - quiet_since_ns_ >= park_after_ns_)
      give_command(controls_, Control::kPark, has_asked_ = true);
  }

  // Whether any team has done something since the last look. If the teams have left, they must then run
  // again: it may have more to do, or have freed a worker's place for a shard that had already gone.
  bool has_worked(int64_t now_ns) {
    uint64_t rounds = 0;
    for (const shm::Counters& shard : counters_) rounds += total(shard, shm::kRounds);
    if (std::exchange(rounds_, rounds) == rounds) return false;
    quiet_since_ns_ = now_ns;
    return true;
  }

  [[nodiscard]] bool has_asked() const { return has_asked_; }

 private:
  // A stale figure costs only a needless launch. They are exact once the teams have left.
  static uint64_t total(const shm::Counters& shard, shm::Counter counter) {
    return shm::load(shard.totals[counter], std::memory_order_relaxed);
  }

  std::span<Control> controls_;
  std::span<const shm::Counters> counters_;
  int64_t park_after_ns_;
  int64_t launched_ns_ = 0;
  int64_t quiet_since_ns_ = 0;
  uint64_t rounds_ = 0;
  bool has_asked_ = false;
};

}  // namespace agentgpu::device

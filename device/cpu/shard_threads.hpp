// A thread for each shard. They sleep between launches.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "device/host/backend.hpp"

namespace agentgpu::device {

class ShardThreads {
 public:
  // Runs one shard's team until it leaves, and calls the observer after each round.
  using Work = std::function<void(uint32_t shard, RoundObserver&)>;

  explicit ShardThreads(uint32_t shards);
  ShardThreads(const ShardThreads&) = delete;
  ShardThreads& operator=(const ShardThreads&) = delete;
  ~ShardThreads();

  // The calling thread only watches, as it does for a GPU. If `observer` throws, the teams are stopped first.
  void run(const Work& work, RoundObserver& observer);

  [[nodiscard]] std::span<std::thread> threads() { return threads_; }

 private:
  void serve(uint32_t shard);
  void stop();

  std::mutex mutex_;
  std::condition_variable launched_;
  std::condition_variable ended_;
  const Work* work_ = nullptr;
  uint64_t launches_ = 0;
  size_t running_ = 0;
  bool is_stopped_ = false;
  alignas(shm::kApart) std::atomic<bool> is_abandoned_ = false;  // Every round reads it.
  std::vector<std::thread> threads_;
};

}  // namespace agentgpu::device

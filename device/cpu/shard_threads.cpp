#include "device/cpu/shard_threads.hpp"

#include <pthread.h>

#include <string>

#include "shm/atomics.hpp"

namespace agentgpu::device {
namespace {

struct Abandoned {};

// What a shard's thread does between rounds.
class BetweenRounds final : public RoundObserver {
 public:
  explicit BetweenRounds(const std::atomic<bool>& is_abandoned) : is_abandoned_(is_abandoned) {}

  void watch(int64_t now_ns, bool may_have_decided) override {
    // A command to stop would not do: a team first ends its release, for which the log must be drained.
    if (is_abandoned_.load(std::memory_order_relaxed)) throw Abandoned();
    yield_policy_.after_round(now_ns, may_have_decided);
  }

 private:
  const std::atomic<bool>& is_abandoned_;
  YieldPolicy yield_policy_;
};

}  // namespace

ShardThreads::ShardThreads(uint32_t shards) {
  try {
    for (uint32_t shard = 0; shard < shards; ++shard) threads_.emplace_back([this, shard] { serve(shard); });
  } catch (...) {
    stop();
    throw;
  }
}

ShardThreads::~ShardThreads() { stop(); }

void ShardThreads::stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopped_ = true;
  }
  launched_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ShardThreads::run(const Work& work, RoundObserver& observer) {
  {
    const std::scoped_lock lock(mutex_);
    work_ = &work;
    running_ = threads_.size();
    ++launches_;
  }
  launched_.notify_all();
  const auto ends_within = [this](std::chrono::microseconds time) {
    std::unique_lock lock(mutex_);
    return ended_.wait_for(lock, time, [this] { return running_ == 0; });
  };
  try {
    while (!ends_within(kPollPeriod)) observer.watch(shm::monotonic_ns(), true);
  } catch (...) {
    is_abandoned_ = true;
    while (!ends_within(kPollPeriod)) {
    }
    throw;
  }
  observer.watch(shm::monotonic_ns(), true);
}

void ShardThreads::serve(uint32_t shard) {
  ::pthread_setname_np(::pthread_self(), std::string("shard-").append(std::to_string(shard)).c_str());
  BetweenRounds between_rounds(is_abandoned_);
  std::unique_lock lock(mutex_);
  for (uint64_t served = 0;; ++served) {
    launched_.wait(lock, [&] { return is_stopped_ || launches_ != served; });
    if (is_stopped_) return;
    lock.unlock();
    try {
      (*work_)(shard, between_rounds);
    } catch (const Abandoned&) {  // NOLINT(bugprone-empty-catch): `run` is throwing the cause.
    }
    lock.lock();
    if (--running_ == 0) ended_.notify_one();
  }
}

}  // namespace agentgpu::device

// Where the shards' memory is and their teams run. Only `run` may be in progress while a team runs:
// on a GPU the rest would wait for the kernel, which is to say for ever.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <thread>

#include "device/shard.hpp"

namespace agentgpu::device {

// The host's share of the work while a team runs.
class RoundObserver {
 public:
  virtual ~RoundObserver() = default;
  // Called again and again on the thread that called `run`. If `may_have_decided` is false, nothing
  // was published since the last call.
  virtual void watch(int64_t now_ns, bool may_have_decided) = 0;
  // Between two looks at a kernel. If nobody needs the thread, it may sleep for up to `kDozeNs`, and then
  // returns true.
  virtual bool doze() { return false; }
};

class NoObserver final : public RoundObserver {
 public:
  void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override {}
};

// A thread that watches teams which run elsewhere looks this often, for sleeping clients and for the log.
inline constexpr std::chrono::microseconds kPollPeriod{20};
inline constexpr int64_t kDozeNs = 1'000'000;

// An idle team lets others have its core now and then: the client that it waits for may need it.
class YieldPolicy {
 public:
  void after_round(int64_t now_ns, bool may_have_decided) {
    if (!may_have_decided && now_ns - yielded_ns_ < kPeriodNs) return;
    if (!may_have_decided) std::this_thread::yield();
    yielded_ns_ = now_ns;
  }

 private:
  static constexpr int64_t kPeriodNs = 10'000;

  int64_t yielded_ns_ = 0;
};

// An address for the team to use, valid until the last copy goes.
using Memory = std::shared_ptr<void>;

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  // Whether the host can read and write what `allocate` returns.
  [[nodiscard]] virtual bool is_host() const = 0;

  // The team's own memory, as zeros.
  virtual Memory allocate(size_t bytes) = 0;
  virtual void upload(void* to, const void* from, size_t bytes) = 0;

  // Lets the team reach the host's anonymous or memfd memory.
  virtual Memory share(void* host, size_t bytes) = 0;

  // Returns when every team has left. `controls` are the shards' own, at the host's addresses.
  virtual void run(std::span<const Shard> shards, std::span<Control> controls, RoundObserver& observer) = 0;

  // The host's threads that would run so many teams. None if that is the caller of `run`, or a GPU.
  virtual std::span<std::thread> threads(uint32_t /*shards*/) { return {}; }
};

}  // namespace agentgpu::device

// Where a shard's memory is and its team runs. Only `run` may be in progress while the team runs:
// on a GPU the rest would wait for the kernel, which is to say for ever.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "device/shard.hpp"

namespace agentgpu::device {

// The host's share of the work while a team runs.
class Watcher {
 public:
  virtual ~Watcher() = default;
  // Called again and again on the thread that called `run`. If `may_have_decided` is false, nothing
  // was published since the last call.
  virtual void watch(int64_t now_ns, bool may_have_decided) = 0;
};

class NoWatcher final : public Watcher {
 public:
  void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override {}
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

  // Returns when the team has left. `control` is the host's address of `shard.control`.
  virtual void run(const Shard& shard, Control& control, Watcher& watcher) = 0;
};

}  // namespace agentgpu::device

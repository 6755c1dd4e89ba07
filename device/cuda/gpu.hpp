// The few calls of the CUDA runtime that the engine makes, so that nothing else needs its headers.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "device/shard.hpp"

namespace agentgpu::device {

class GpuError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Failures throw GpuError. While the kernel runs, only `is_running` may be called.
class Gpu {
 public:
  struct Facts {
    std::string name;
    bool has_display_watchdog = false;
    bool is_time_sliced = false;  // Another process computes on it, and not through MPS.
    uint32_t multiprocessors = limits::kShards;
  };

  virtual ~Gpu() = default;

  [[nodiscard]] virtual Facts facts() const = 0;

  virtual void* allocate(size_t bytes) = 0;
  virtual void free(void* memory) noexcept = 0;
  virtual void clear(void* memory, size_t bytes) = 0;
  virtual void upload(void* to, const void* from, size_t bytes) = 0;

  // Pins host memory, and returns the device's address for it.
  virtual void* register_host(void* host, size_t bytes) = 0;
  virtual void unregister_host(void* host) noexcept = 0;

  // A block for each shard. If it `sets_clock`, each first waits for `Control::host_ns` to change.
  virtual void launch(std::span<const Shard> shards, bool sets_clock) = 0;
  virtual bool is_running() = 0;
};

// The first visible GPU. Throws GpuError if there is none to use, or this build has no CUDA.
std::shared_ptr<Gpu> open_gpu();

}  // namespace agentgpu::device

#pragma once

#include <memory>

#include "device/backend.hpp"

namespace agentgpu::device {

// The memory of any team of host threads.
class HostBackend : public Backend {
 public:
  [[nodiscard]] bool is_host() const override { return true; }
  Memory allocate(size_t bytes) override;
  void upload(void* to, const void* from, size_t bytes) override;
  Memory share(void* host, size_t bytes) override;
};

// Runs the scheduler on the thread that calls `run`.
std::unique_ptr<Backend> make_cpu_backend();

}  // namespace agentgpu::device

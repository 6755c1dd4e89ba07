// The backend that runs each shard on a host thread.
#pragma once

#include <memory>

#include "device/host/backend.hpp"

namespace agentgpu::device {

// The memory of any team of host threads.
class HostBackend : public Backend {
 public:
  [[nodiscard]] bool is_host() const override { return true; }
  Memory allocate(size_t bytes) override;
  void upload(void* to, const void* from, size_t bytes) override;
  Memory share(void* host, size_t bytes) override;
};

// Runs one shard on the thread that calls `run`, and several on a thread each. On a virtual clock they take
// turns on the caller's, so that a run can be repeated.
std::unique_ptr<Backend> make_cpu_backend();

}  // namespace agentgpu::device

// What all the parts of one machine know of their cluster.
#pragma once

#include <atomic>
#include <cstdint>

#include "cluster/database/schema.hpp"
#include "cluster/peers/tls.hpp"
#include "daemon/daemon.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::daemon {

// The database's date, which is the same for every leader.
class DatabaseClock {
 public:
  [[nodiscard]] int64_t date_ns() const { return shm::monotonic_ns() + offset_ns_; }
  [[nodiscard]] int64_t ahead_ns() const { return date_ns() - core::system_wall_ns(); }

  // The database read its clock after `asked_ns`. An offset that agrees with that stays, so a slow answer is
  // harmless.
  void set(int64_t date_ns, int64_t asked_ns) {
    offset_ns_ = std::clamp(offset_ns_.load(), date_ns - shm::monotonic_ns(), date_ns - asked_ns);
  }

 private:
  std::atomic<int64_t> offset_ns_ = 0;
};

struct ClusterContext {
  const Options& options;
  const OpenGpu& open_gpu;
  cluster::Url url;
  cluster::Identity identity;
  cluster::TlsContext tls{identity.key};
  DatabaseClock clock = {};
};

}  // namespace agentgpu::daemon

// The daemon's options, and the function that starts its parts, serves, and stops them.
#pragma once

#include <optional>
#include <string>

#include "cluster/peers/address.hpp"
#include "core/options.hpp"
#include "daemon/engine/engine_choice.hpp"
#include "daemon/monitoring/metrics_server.hpp"
#include "daemon/service/service_manager.hpp"
#include "daemon/socket/users.hpp"

namespace agentgpu::daemon {

inline constexpr uint32_t kUsualSocketMode = 0660;

struct ClusterOptions {
  std::string url = {};  // Empty outside a cluster. It may hold a password.
  cluster::Address address = {};
  bool may_lead = true;
  int64_t lease_ms = 5000;
};

struct Options {
  std::string socket;
  std::optional<service_manager::Socket> inherited = {};  // It takes the place of `socket`.
  RequestedEngine engine = RequestedEngine::kAuto;
  std::optional<int> engine_cpu = {};
  device::Settings settings = {};
  bool is_table_size_given = false;
  std::string state_dir = {};  // Empty to keep nothing.
  ClusterOptions cluster = {};
  std::string programs_dir = {};
  std::optional<MetricsAddress> metrics = {};
  core::Compaction compaction = {};
  uint32_t socket_mode = kUsualSocketMode;
  Users users = {};
  std::chrono::milliseconds gpu_patience = device::kGpuPatience;
  std::string recovered_from = {};  // The GPU's failure that ended the process before this one.
  bool shuns_gpu = false;           // It failed twice.
};

// The GPU failed while it was serving. Only a new process can use one again.
class GpuLost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws, with the cause, unless the engine could have the CPUs that it is to be pinned to.
void check_engine_cpus(const Options& options);

// Starts, serves until `stop_fd` is readable, and cleans up. Throws if it can't start, or the engine or the
// journal fails. SIGHUP must be blocked.
void run_daemon(const Options& options, const OpenGpu& open_gpu, int stop_fd);

}  // namespace agentgpu::daemon

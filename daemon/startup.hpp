// The steps of a start that a daemon on its own shares with a machine of a cluster.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "daemon/daemon.hpp"
#include "daemon/socket/endpoint.hpp"
#include "daemon/socket/server.hpp"

namespace agentgpu::daemon {

struct Started {
  std::unique_ptr<core::Runtime> runtime;
  std::string engine_reason;
};

Endpoint claim_endpoint(const Options& options);

// `wanted` has the date and the way to open the store. The rest of it comes from `options`.
Started start_runtime(const Options& options, const OpenGpu& open_gpu, journal::Disk* disk,
                      core::Options wanted);

// What the recovery has had to give up.
void log_recovery(const core::Runtime& runtime);
void log_tuning(const device::Tuning& tuning);
std::vector<uint64_t> expected_clients(const core::Runtime& runtime);

std::unique_ptr<MetricsServer> serve_metrics(std::unique_ptr<MetricsServer> metrics,
                                             const shm::StatusPage& page);
// Every few seconds, for the metrics.
void count_orphans_in(Server& server, EngineThread& engine_thread);

}  // namespace agentgpu::daemon

// What several commands say of a snapshot, so that they say it alike.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ctl/output/json.hpp"
#include "shm/snapshot.hpp"

namespace agentgpu::ctl::monitor {

// Nothing if this process can't see that one, or if it may be on another machine. A process chooses its own
// name.
std::optional<std::string> process_name(const shm::Snapshot::Client& client, const shm::Snapshot& snapshot);
std::optional<std::string> user_name(const shm::Snapshot::Client& client, const shm::Snapshot& snapshot);

inline int64_t heartbeat_age_ms(const shm::Snapshot& snapshot) {
  return (snapshot.taken_ns - snapshot.heartbeat_ns) / 1'000'000;
}
// Why its numbers are old, if they are.
std::optional<std::string> stale_warning(const shm::Snapshot& snapshot);
// Throws `agentgpu::Error`, with the cause, if it has none.
shm::Snapshot with_figures(shm::Snapshot snapshot);

inline constexpr const char* kOneCandidate =
    "only one machine may lead, so nothing is decided while it is down";
inline constexpr const char* kAsynchronousStandby =
    "the database's standby is asynchronous, so promoting it can lose decisions";
std::string lost_commits_phrase(int64_t date_ms);
Json cluster_json(const shm::Snapshot::Cluster& cluster);

std::vector<shm::Snapshot::Client> fullest_rings_first(std::vector<shm::Snapshot::Client> clients);

Json clients_json(const shm::Snapshot& snapshot);
Json queues_json(const shm::Snapshot& snapshot);
Json programs_json(const shm::Snapshot& snapshot);
Json timers_json(const shm::Snapshot& snapshot);
Json percentiles_json(const shm::Histogram& durations);

}  // namespace agentgpu::ctl::monitor

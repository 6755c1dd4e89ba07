// What several commands say of a snapshot, so that they say it alike.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ctl/output/json.hpp"
#include "shm/snapshot.hpp"

namespace agentgpu::ctl::monitor {

// Nothing if this process can't see that one. A process chooses its own name.
std::optional<std::string> process_name(uint32_t pid);
std::optional<std::string> user_name(uint32_t uid);

inline int64_t heartbeat_age_ms(const shm::Snapshot& snapshot) {
  return (snapshot.taken_ns - snapshot.heartbeat_ns) / 1'000'000;
}
std::string stuck_warning(const shm::Snapshot& snapshot);

std::vector<shm::Snapshot::Client> fullest_rings_first(std::vector<shm::Snapshot::Client> clients);

Json clients_json(const shm::Snapshot& snapshot);
Json queues_json(const shm::Snapshot& snapshot);
Json programs_json(const shm::Snapshot& snapshot);
Json timers_json(const shm::Snapshot& snapshot);
Json percentiles_json(const shm::Histogram& durations);

}  // namespace agentgpu::ctl::monitor

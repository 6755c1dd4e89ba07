#include "ctl/monitor/facts.hpp"

#include <fmt/format.h>
#include <pwd.h>

#include <algorithm>
#include <fstream>
#include <map>

namespace agentgpu::ctl::monitor {

std::optional<std::string> process_name(uint32_t pid) {
  std::ifstream file(fmt::format("/proc/{}/comm", pid));
  std::string name;
  if (!std::getline(file, name, '\0')) return std::nullopt;
  name.pop_back();  // The kernel's line feed. Any other is part of the name.
  return name;
}

std::optional<std::string> user_name(uint32_t uid) {
  static std::map<uint32_t, std::optional<std::string>> names;  // A look-up may go over the network.
  const auto [known, is_new] = names.try_emplace(uid);
  if (const passwd* const entry = is_new ? ::getpwuid(uid) : nullptr) known->second = entry->pw_name;
  return known->second;
}

std::string stuck_warning(const shm::Snapshot& snapshot) {
  return fmt::format("no heartbeat for {} ms: the daemon is stopped or stuck, and these numbers are that old",
                     heartbeat_age_ms(snapshot));
}

std::vector<shm::Snapshot::Client> fullest_rings_first(std::vector<shm::Snapshot::Client> clients) {
  std::ranges::sort(clients, {}, [](const shm::Snapshot::Client& client) {
    return std::pair(-int64_t{client.input_slots} - client.decision_slots, client.port);
  });
  return clients;
}

Json clients_json(const shm::Snapshot& snapshot) {
  Json rows = Json::array();
  for (const shm::Snapshot::Client& client : snapshot.clients) {
    Json row = Json::object();
    row.set("pid", client.pid).set("process", process_name(client.pid));
    row.set("uid", client.uid).set("user", user_name(client.uid)).set("namespace", client.space);
    row.set("attached_ms", (snapshot.taken_ns - client.attached_ns) / 1'000'000);
    row.set("input_slots", client.input_slots).set("decision_slots", client.decision_slots);
    if (!client.queue.empty())
      row.set("queue", client.queue).set("held", client.held).set("capacity", client.capacity);
    rows.push(row);
  }
  return rows;
}

Json queues_json(const shm::Snapshot& snapshot) {
  Json rows = Json::array();
  for (const shm::Snapshot::Queue& queue : snapshot.queues) {
    Json row = Json::object();
    row.set("queue", queue.name).set("namespace", queue.space).set("waiting", queue.waiting);
    rows.push(row.set("held", queue.held).set("capacity", queue.capacity).set("workers", queue.workers));
  }
  return rows;
}

Json programs_json(const shm::Snapshot& snapshot) {
  Json rows = Json::array();
  for (const shm::Snapshot::Version& version : snapshot.versions) {
    Json row = Json::object();
    row.set("program", version.program).set("namespace", version.space);
    row.set("version", version.number)
        .set("current", version.is_current)
        .set("compiled", version.is_compiled);
    rows.push(row.set("running_sessions", version.running).set("final_sessions", version.finals));
  }
  return rows;
}

Json timers_json(const shm::Snapshot& snapshot) {
  return Json::object()
      .set("running", snapshot.totals[shm::kTimers])
      .set("lag_ns", snapshot.totals[shm::kTimerLagNs]);
}

Json percentiles_json(const shm::Histogram& durations) {
  Json object = Json::object();
  object.set("samples", durations.count());
  object.set("p50", durations.quantile_ns(0.5)).set("p90", durations.quantile_ns(0.9));
  return object.set("p99", durations.quantile_ns(0.99)).set("max", durations.quantile_ns(1));
}

}  // namespace agentgpu::ctl::monitor

#include "ctl/monitor/facts.hpp"

#include <fmt/format.h>
#include <pwd.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <map>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::ctl::monitor {

std::optional<std::string> process_name(const shm::Snapshot::Client& client, const shm::Snapshot& snapshot) {
  if (snapshot.is_from_leader) return std::nullopt;
  std::ifstream file(fmt::format("/proc/{}/comm", client.pid));
  std::string name;
  if (!std::getline(file, name, '\0')) return std::nullopt;
  name.pop_back();  // The kernel's line feed. Any other is part of the name.
  return name;
}

std::optional<std::string> user_name(const shm::Snapshot::Client& client, const shm::Snapshot& snapshot) {
  if (snapshot.is_from_leader) return std::nullopt;
  static std::map<uint32_t, std::optional<std::string>> names;  // A look-up may go over the network.
  const auto [known, is_new] = names.try_emplace(client.uid);
  if (const passwd* const entry = is_new ? ::getpwuid(client.uid) : nullptr) known->second = entry->pw_name;
  return known->second;
}

std::optional<std::string> stale_warning(const shm::Snapshot& snapshot) {
  if (!snapshot.has_figures())
    return "this machine has yet to hear from a leader: " + snapshot.cluster->problem;
  if (snapshot.lacks_leader()) {
    return fmt::format("no leader, so these numbers are {} ms old: {}", heartbeat_age_ms(snapshot),
                       snapshot.cluster->problem);
  }
  if (!snapshot.is_stuck()) return std::nullopt;
  return fmt::format("no heartbeat for {} ms: the daemon is stopped or stuck, and these numbers are that old",
                     heartbeat_age_ms(snapshot));
}

shm::Snapshot with_figures(shm::Snapshot snapshot) {
  if (!snapshot.has_figures()) throw Error(AGENTGPU_ERROR_NO_DAEMON, *stale_warning(snapshot));
  return snapshot;
}

std::string lost_commits_phrase(int64_t date_ms) {
  const time_t seconds = date_ms / 1000;
  std::array<char, 32> date{};
  if (tm parts{}; ::gmtime_r(&seconds, &parts) != nullptr)
    std::strftime(date.data(), date.size(), "%FT%TZ", &parts);
  return fmt::format("at {} the database was found to have lost commits, so some tools may have run twice",
                     date.data());
}

Json cluster_json(const shm::Snapshot::Cluster& cluster) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json(nullptr) : Json(text); };
  Json object = Json::object();
  object.set("url", cluster.url).set("leader", or_null(cluster.leader)).set("term", cluster.term);
  object.set("is_leader", cluster.is_leader).set("has_leader", cluster.has_leader);
  object.set("has_database", cluster.has_database).set("problem", or_null(cluster.problem));
  object.set("machines", cluster.machines).set("candidates", cluster.candidates);
  object.set("asynchronous_standby", cluster.has_asynchronous_standby);
  return object.set("lost_commits_ms",
                    cluster.lost_commits_ms != 0 ? Json(cluster.lost_commits_ms) : Json(nullptr));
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
    row.set("pid", client.pid).set("process", process_name(client, snapshot));
    row.set("uid", client.uid).set("user", user_name(client, snapshot)).set("namespace", client.space);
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

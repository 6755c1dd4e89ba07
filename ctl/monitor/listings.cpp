// `agentgpuctl clients`, `queues` and `programs`.
#include <fmt/format.h>

#include "client/admin.hpp"
#include "ctl/monitor/facts.hpp"
#include "ctl/monitor/monitor.hpp"
#include "ctl/monitor/status_page.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/styled_table.hpp"
#include "ctl/output/text.hpp"
#include "ctl/output/units.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::ctl {
namespace monitor {
namespace {

Grid clients_listing(const shm::Snapshot& snapshot) {
  Grid grid{{{"PID", Grid::kNumber},
             {"PROCESS", Grid::kName},
             {"USER", Grid::kName},
             {"NAMESPACE", Grid::kName},
             {"AGE", Grid::kNumber},
             {"INPUTS", Grid::kNumber},
             {"DECISIONS", Grid::kNumber},
             {"HELD", Grid::kNumber},
             {"QUEUE", Grid::kName}}};
  for (const shm::Snapshot::Client& client : snapshot.clients) {
    const bool is_worker = !client.queue.empty();
    grid.rows.push_back({std::to_string(client.pid), process_name(client, snapshot).value_or("?"),
                         user_name(client, snapshot).value_or(std::to_string(client.uid)), client.space,
                         brief_age(snapshot.taken_ns - client.attached_ns), grouped(client.input_slots),
                         grouped(client.decision_slots),
                         is_worker ? fmt::format("{}/{}", client.held, client.capacity) : "-",
                         is_worker ? client.queue : "-"});
  }
  return grid;
}

Grid queues_listing(const shm::Snapshot& snapshot) {
  Grid grid{{{"QUEUE", Grid::kName},
             {"NAMESPACE", Grid::kName},
             {"WAITING", Grid::kNumber},
             {"HELD", Grid::kNumber},
             {"CAPACITY", Grid::kNumber},
             {"WORKERS", Grid::kNumber}}};
  for (const shm::Snapshot::Queue& queue : snapshot.queues) {
    grid.rows.push_back({queue.name, queue.space, grouped(queue.waiting), grouped(queue.held),
                         grouped(queue.capacity), grouped(queue.workers)});
  }
  return grid;
}

Grid programs_listing(const shm::Snapshot& snapshot) {
  Grid grid{{{"PROGRAM", Grid::kName},
             {"NAMESPACE", Grid::kName},
             {"VERSION", Grid::kNumber},
             {"CURRENT", Grid::kName},
             {"RUNNING", Grid::kNumber},
             {"FINAL", Grid::kNumber},
             {"COMPILED", Grid::kName}}};
  for (const shm::Snapshot::Version& version : snapshot.versions) {
    grid.rows.push_back({version.program, version.space, std::to_string(version.number),
                         version.is_current ? "yes" : "no", grouped(version.running), grouped(version.finals),
                         version.is_compiled ? "yes" : "no"});
  }
  return grid;
}

// Every namespace for those who may read the file, and else the user's own. In a cluster the file is a copy,
// which may lack what the last command did, so the leader is asked if it can be.
shm::Snapshot readable_snapshot(const std::string& socket) try {
  shm::Snapshot shown = with_figures(shm::take_snapshot(*map_status_page(socket)));
  if (!shown.cluster || stale_warning(shown)) return shown;
  return shm::take_snapshot(*client::recounted_status_page(socket));
} catch (const StatusForbidden&) {
  return shm::take_snapshot(*client::own_status_page(socket));
}

int print_listing(const Options& options, std::string_view key, Json (*as_json)(const shm::Snapshot&),
                  Grid (*as_grid)(const shm::Snapshot&)) {
  const shm::Snapshot snapshot = readable_snapshot(shm::socket_path(options.socket));
  const std::optional<std::string> warning = stale_warning(snapshot);
  if (options.json) {
    Json object = Json::object();
    if (warning) object.set("warning", *warning);
    object.set(key, as_json(snapshot)).print();
    return kDone;
  }
  if (warning) fmt::print(stderr, "agentgpuctl: {}\n", printable(*warning, Escape::kAllInvisible));
  print_lines(as_grid(snapshot).lines());
  return kDone;
}

}  // namespace
}  // namespace monitor

int run_clients(const Options& options) {
  return monitor::print_listing(options, "clients", monitor::clients_json, monitor::clients_listing);
}

int run_queues(const Options& options) {
  return monitor::print_listing(options, "queues", monitor::queues_json, monitor::queues_listing);
}

int run_programs(const Options& options) {
  return monitor::print_listing(options, "programs", monitor::programs_json, monitor::programs_listing);
}

}  // namespace agentgpu::ctl

// `agentgpuctl cluster status`: what the database says, read from there or through this machine's daemon.
#include <fmt/core.h>

#include <algorithm>

#include "client/connection.hpp"
#include "cluster/overview.hpp"
#include "ctl/cluster/commands.hpp"
#include "ctl/monitor/facts.hpp"
#include "ctl/monitor/status_page.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/styled_table.hpp"
#include "ctl/output/text.hpp"
#include "ctl/output/units.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::ctl {
namespace cluster_status {
namespace {

using cluster::Machine;
using cluster::Overview;

Overview ask_database(const std::string& url) {
  cluster::Connection connection(cluster::Url(url), {});
  return cluster::read_overview(connection);
}

Overview ask_daemon(const std::string& socket) {
  if (!shm::take_snapshot(*map_status_page(socket)).cluster) {
    throw std::runtime_error(
        fmt::format("the daemon at {} is in no cluster; name another's --socket, or give a URL", socket));
  }
  const client::Connection::Reply reply =
      client::Connection(socket).ask(shm::MessageKind::kOverview, shm::MessageKind::kDone);
  if (reply.descriptors.empty()) throw std::runtime_error("cannot receive a file: too many are open");
  const auto bytes = shm::body_of<uint32_t>(reply.body);
  const auto packed = shm::map_file(reply.descriptors.front(), bytes, shm::Access::kReadOnly);
  return cluster::unpack_overview({static_cast<const char*>(packed.get()), bytes});
}

bool has_leader(const Overview& all) { return all.lease.is_held && !all.lease.address.empty(); }
bool leads(const Machine& machine, const Overview& all) {
  return has_leader(all) && machine.id == all.lease.machine;
}
bool is_in_touch(const Machine& machine, const Overview& all) {
  return machine.is_alive && has_leader(all) && machine.follows == all.lease.token;
}
const char* role_of(const Machine& machine, const Overview& all) {
  if (leads(machine, all)) return "leader";
  return !machine.is_alive ? "gone" : machine.address.empty() ? "relay" : "candidate";
}

std::vector<std::string> warnings_of(const Overview& all) {
  std::vector<std::string> warnings;
  if (all.lease.is_held && !has_leader(all)) {
    warnings.emplace_back("an import holds the lease");
  } else if (all.has_unfinished_import) {
    warnings.emplace_back("an import was interrupted, and no machine can lead until it is run again");
  } else if (!has_leader(all)) {
    warnings.emplace_back("no machine leads, so nothing is decided");
  }
  const auto may_lead = [](const Machine& one) { return one.is_alive && !one.address.empty(); };
  if (std::ranges::count_if(all.machines, may_lead) == 1) warnings.emplace_back(monitor::kOneCandidate);
  if (all.has_asynchronous_standby) warnings.emplace_back(monitor::kAsynchronousStandby);
  if (all.lost_commits_ms != 0) warnings.push_back(monitor::lost_commits_phrase(all.lost_commits_ms));
  return warnings;
}

Json text_or_null(const std::string& text) { return text.empty() ? Json(nullptr) : Json(text); }

void print_json(const Overview& all) {
  Json machines = Json::array();
  for (const Machine& machine : all.machines) {
    Json row = Json::object();
    row.set("name", machine.name).set("version", machine.version);
    row.set("address", text_or_null(machine.address)).set("role", role_of(machine, all));
    row.set("in_touch", is_in_touch(machine, all)).set("joined_ms", machine.joined_ms);
    machines.push(row.set("problem", text_or_null(machine.problem)));
  }
  Json warnings = Json::array();
  for (const std::string& warning : warnings_of(all)) warnings.push(warning);
  Json object = Json::object();
  object.set("url", all.url).set("leader", text_or_null(has_leader(all) ? all.lease.address : ""));
  object.set("term", all.lease.term).set("lease_ms", all.lease.lease_ms);
  object.set("lease_left_ms", all.lease_left_ms).set("machines", machines);
  object.set("journal_bytes", all.journal_bytes).set("store_bytes", all.store_bytes);
  object.set("asynchronous_standby", all.has_asynchronous_standby);
  object.set("lost_commits_ms", all.lost_commits_ms != 0 ? Json(all.lost_commits_ms) : Json(nullptr));
  object.set("warnings", warnings).print();
}

void print_text(const Overview& all) {
  const auto row = [](std::string_view label, std::string_view text) {
    print_row(label, printable(text, Escape::kAllInvisible));
  };
  for (const std::string& warning : warnings_of(all)) row("WARNING", warning);
  row("cluster", all.url);
  row("leader", has_leader(all) ? all.lease.address : "none");
  row("term", grouped(all.lease.term));
  row("lease", all.lease.is_held
                   ? fmt::format("{} of {} ms left", grouped(all.lease_left_ms), grouped(all.lease.lease_ms))
                   : "free");
  row("journal", brief_bytes(all.journal_bytes));
  row("payloads", brief_bytes(all.store_bytes));
  if (all.machines.empty()) return row("machines", "none");

  Grid grid{{{"MACHINE", Grid::kName},
             {"ROLE", Grid::kName},
             {"VERSION", Grid::kName},
             {"ADDRESS", Grid::kName},
             {"AGE", Grid::kNumber},
             {"IN TOUCH", Grid::kName},
             {"PROBLEM", Grid::kName}}};
  for (const Machine& machine : all.machines) {
    const int64_t age_ms = std::max<int64_t>(all.lease.date_ns / 1'000'000 - machine.joined_ms, 0);
    grid.rows.push_back({machine.name, role_of(machine, all), machine.version,
                         machine.address.empty() ? "-" : machine.address, brief_age(age_ms * 1'000'000),
                         is_in_touch(machine, all) ? "yes" : "no",
                         machine.problem.empty() ? "-" : machine.problem});
  }
  fmt::print("\n");
  print_lines(grid.lines());
}

}  // namespace
}  // namespace cluster_status

int run_cluster_status(const Options& options, const std::optional<std::string>& url) {
  const cluster::Overview overview =
      url ? cluster_status::ask_database(*url) : cluster_status::ask_daemon(shm::socket_path(options.socket));
  (options.json ? cluster_status::print_json : cluster_status::print_text)(overview);
  return cluster_status::has_leader(overview) ? kDone : kFailed;
}

}  // namespace agentgpu::ctl

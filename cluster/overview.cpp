#include "cluster/overview.hpp"

#include <fmt/core.h>

#include "cluster/database/schema.hpp"
#include "cluster/transfer.hpp"
#include "shm/protocol.hpp"
#include "shm/store_protocol.hpp"

namespace agentgpu::cluster {
namespace {

void each_field(auto& all, const auto& visit) {
  auto& lease = all.lease;
  visit(all.url, lease.cluster, lease.term, lease.token, lease.machine, lease.address, lease.is_held,
        lease.resignations, lease.date_ns, lease.lease_ms, all.lease_left_ms, all.journal_bytes,
        all.store_bytes, all.lost_commits_ms, all.has_asynchronous_standby, all.has_unfinished_import);
}

void each_machine_field(auto& machine, const auto& visit) {
  visit(machine.id, machine.name, machine.version, machine.address, machine.follows, machine.problem,
        machine.joined_ms, machine.is_alive);
}

void put(std::string& packed, int64_t number) { packed += shm::as_body(number); }
void put(std::string& packed, const std::string& text) {
  put(packed, std::ssize(text));
  packed += text;
}

void take(shm::Unpacker& rest, int64_t& number) { number = rest.take<int64_t>(); }
void take(shm::Unpacker& rest, bool& flag) { flag = rest.take<int64_t>() != 0; }
void take(shm::Unpacker& rest, std::string& text) { text = rest.take(rest.take<uint64_t>()); }

}  // namespace

Overview read_overview(Connection& connection) {
  require_cluster(connection);
  const Result found = connection.run(
      "SELECT (extract(epoch FROM greatest(expires, clock_timestamp()) - clock_timestamp()) * 1000)::bigint,"
      " pg_total_relation_size('@.journal_writes'),"
      " pg_total_relation_size('@.store_pages') + pg_total_relation_size('@.store_log'),"
      " EXISTS (SELECT FROM @.journal_files WHERE name = $1) FROM @.lease",
      kImportMarker);
  const Census census = take_census(connection, 0);
  return {.url = connection.url().shown(),
          .lease = read_lease(connection),
          .lease_left_ms = std::max<int64_t>(found.integer(0, 0), 0),
          .machines = list_machines(connection),
          .journal_bytes = found.integer(0, 1),
          .store_bytes = found.integer(0, 2),
          .lost_commits_ms = census.lost_commits_ms,
          .has_asynchronous_standby = census.has_asynchronous_standby,
          .has_unfinished_import = found.integer(0, 3) != 0};
}

std::string pack(const Overview& overview) {
  std::string packed;
  const auto put_all = [&packed](const auto&... fields) { (put(packed, fields), ...); };
  each_field(overview, put_all);
  for (const Machine& machine : overview.machines) each_machine_field(machine, put_all);
  return packed;
}

Overview unpack_overview(std::string_view packed) {
  shm::Unpacker rest(packed);
  const auto take_all = [&rest](auto&... fields) { (take(rest, fields), ...); };
  Overview overview;
  each_field(overview, take_all);
  while (!rest.is_empty() && !rest.is_short()) each_machine_field(overview.machines.emplace_back(), take_all);
  if (rest.is_short()) throw std::runtime_error("the daemon's description of its cluster is cut short");
  return overview;
}

}  // namespace agentgpu::cluster

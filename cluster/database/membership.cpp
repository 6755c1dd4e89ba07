#include "cluster/database/membership.hpp"

namespace agentgpu::cluster {

Lease read_lease(Connection& connection) {
  const Result found = connection.run(
      "SELECT id, term, token, machine, address, expires > clock_timestamp(), resignations,"
      " (extract(epoch FROM clock_timestamp()) * 1e9)::bigint, lease_ms FROM @.cluster, @.lease");
  if (found.rows() != 1) throw DatabaseError(connection.url().shown() + ": the lease's row is missing");
  const auto at = [&found](int column) { return found.integer(0, column); };
  return {at(0), at(1), at(2), at(3), std::string(found.bytes(0, 4)), at(5) != 0, at(6), at(7), at(8)};
}

bool take_lease(Connection& connection, const Machine& machine, const Bid& bid) {
  const Result taken =
      connection.run("SELECT @.take_lease($1, $2, $3, $4, $5, $6 * interval '1 ms')", bid.after, bid.token,
                     machine.id, machine.address, bid.lease_ms, bid.wait_ms);
  return taken.integer(0, 0) != 0;
}

// Durably, or a leader beside an old primary would go on after its standby was promoted.
bool renew_lease(Connection& connection, int64_t token, int64_t lease_ms, bool has_followers) {
  const Result renewed = connection.run(
      "WITH gone AS (DELETE FROM @.machines WHERE id IN (SELECT id FROM @.machines"
      "  WHERE expires < now() - interval '10 minutes' FOR UPDATE SKIP LOCKED))"
      " UPDATE @.lease SET expires = clock_timestamp() + $2 * interval '1 ms',"
      "  resignations = resignations * (1 - $3)"
      " FROM @.commit_durably(), set_config('lock_timeout', '1s', true) WHERE token = $1 RETURNING 1",
      token, lease_ms, has_followers);
  return renewed.rows() == 1;
}

void release_lease(Connection& connection, int64_t token, bool is_unreachable) {
  connection.run(
      "UPDATE @.lease SET expires = least(expires, clock_timestamp()), machine = 0,"
      " resignations = resignations + $2 FROM @.commit_lightly() WHERE token = $1",
      token, is_unreachable);
}

void report(Connection& connection, const Machine& machine, int64_t lease_ms) {
  connection.run(
      "INSERT INTO @.machines SELECT $1, $2, $3, $4, now(), now() + $5 * interval '1 ms', $6, $7"
      " FROM @.commit_lightly() ON CONFLICT (id) DO UPDATE SET expires = excluded.expires, follows = $6, "
      "problem = $7",
      machine.id, machine.name, machine.version, machine.address, lease_ms, machine.follows, machine.problem);
}

void leave(Connection& connection, int64_t machine) {
  connection.run("DELETE FROM @.machines USING @.commit_lightly() WHERE id = $1", machine);
}

void note_lost_commits(Connection& connection) {
  connection.run("UPDATE @.cluster SET lost_commits = now() FROM @.commit_lightly()");
}

Census take_census(Connection& connection, int64_t machine) {
  const Result found = connection.run(
      "SELECT count(*), count(*) FILTER (WHERE address <> ''),"
      " count(*) FILTER (WHERE address <> '' AND joined > (SELECT joined FROM @.machines WHERE id = $1)),"
      " count(*) FILTER (WHERE follows = (SELECT token FROM @.lease)),"
      " (SELECT (extract(epoch FROM lost_commits) * 1000)::bigint FROM @.cluster),"
      " current_setting('synchronous_standby_names') = '' AND EXISTS (SELECT FROM pg_stat_replication)"
      " FROM @.machines WHERE id <> $1 AND expires > now()",
      machine);
  const auto at = [&found](int column) { return found.integer(0, column); };
  return {at(0), at(1), at(2), at(3), at(4), at(5) != 0};
}

std::vector<Machine> list_machines(Connection& connection) {
  const Result found = connection.run(
      "SELECT id, name, version, address, follows, problem, (extract(epoch FROM joined) * 1000)::bigint,"
      " expires > now() FROM @.machines ORDER BY joined");
  std::vector<Machine> machines;
  for (int row = 0; row < found.rows(); ++row) {
    const auto text = [&](int column) { return std::string(found.bytes(row, column)); };
    machines.push_back({found.integer(row, 0), text(1), text(2), text(3), found.integer(row, 4), text(5),
                        found.integer(row, 6), found.integer(row, 7) != 0});
  }
  return machines;
}

}  // namespace agentgpu::cluster

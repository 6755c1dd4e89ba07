// The lease and the list of machines. Every time here is on the database's clock.
//
// The lease only says when to take over. Safety rests on its token, which each write checks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cluster/database/connection.hpp"

namespace agentgpu::cluster {

struct Lease {
  int64_t cluster = 0;  // The id.
  int64_t term = 0;     // Counts takeovers, for people.
  int64_t token = 0;    // Random for each term, since a restored database would give a number out again.
  int64_t machine = 0;
  std::string address;
  bool is_held = false;
  int64_t resignations = 0;  // In a row, by leaders that no other machine could reach.
  int64_t date_ns = 0;
  int64_t lease_ms = 0;
};

struct Machine {
  int64_t id = 0;
  std::string name;
  std::string version;
  std::string address;  // Empty if it never leads.
  int64_t follows = 0;  // The token of the leader that it is in touch with, or 0.
  std::string problem = {};
  // These two are only read.
  int64_t joined_ms = 0;
  bool is_alive = false;
};

// As one machine sees it. The counts are of the others that are alive.
struct Census {
  int64_t machines = 0;
  int64_t candidates = 0;
  int64_t younger_candidates = 0;
  int64_t followers = 0;        // Of the present leader.
  int64_t lost_commits_ms = 0;  // When a machine last noticed that the database had lost some, or 0.
  bool has_asynchronous_standby = false;
};

Lease read_lease(Connection& connection);
struct Bid {
  int64_t token;
  int64_t after;  // The token that the lease must still have.
  int64_t lease_ms;
  int64_t wait_ms = 0;
};
// Succeeds if the lease ended at least `wait_ms` ago, or is this machine's. The last leader can then write no
// more.
bool take_lease(Connection& connection, const Machine& machine, const Bid& bid);
// False if another machine has taken it.
bool renew_lease(Connection& connection, int64_t token, int64_t lease_ms, bool has_followers);
void release_lease(Connection& connection, int64_t token, bool is_unreachable);

// The machine counts as alive for `lease_ms`.
void report(Connection& connection, const Machine& machine, int64_t lease_ms);
void leave(Connection& connection, int64_t machine);
void note_lost_commits(Connection& connection);
Census take_census(Connection& connection, int64_t machine);
// The oldest first. One that has died stays for ten minutes.
std::vector<Machine> list_machines(Connection& connection);

}  // namespace agentgpu::cluster

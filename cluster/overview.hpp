// What the database says of a cluster, for an operator. Reading it changes nothing.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cluster/database/membership.hpp"

namespace agentgpu::cluster {

struct Overview {
  std::string url;  // Without a password.
  Lease lease;
  int64_t lease_left_ms = 0;
  std::vector<Machine> machines;
  int64_t journal_bytes = 0;  // These two are what the tables take on the server's disk.
  int64_t store_bytes = 0;
  int64_t lost_commits_ms = 0;
  bool has_asynchronous_standby = false;
  bool has_unfinished_import = false;
};

// Throws if the schema holds no cluster.
Overview read_overview(Connection& connection);

// For its way from a daemon to agentgpuctl.
std::string pack(const Overview& overview);
Overview unpack_overview(std::string_view packed);

}  // namespace agentgpu::cluster

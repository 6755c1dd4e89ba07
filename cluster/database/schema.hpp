// A cluster's tables. This is a stored format: docs/reference/cluster-format.md describes it.
#pragma once

#include <array>
#include <cstdint>

#include "cluster/database/connection.hpp"

namespace agentgpu::cluster {

inline constexpr int64_t kSchemaVersion = 1;

using Key = std::array<unsigned char, 32>;

struct Identity {
  int64_t id;
  Key key;  // The machines know each other by it.
};

bool has_cluster(Connection& connection);

// Makes the schema and its tables if there are none. Throws if they are of another version.
Identity open_cluster(Connection& connection);

}  // namespace agentgpu::cluster

// The team's own copy of `shm::Census`. `Census` keeps it up to date and publishes it.
#pragma once

#include <array>
#include <cstdint>

#include "shm/status.hpp"

namespace agentgpu::device {

// The latest walk that counts orphans.
struct OrphanCount {
  uint64_t cursor;
  uint32_t requests;    // The host's, when it began,
  uint32_t orphanings;  // and the shard's.
  uint32_t found;
  bool found_none;
  std::array<uint32_t, limits::kVersions> by_version;
};

struct CensusCounts {
  std::array<shm::Census::Version, limits::kVersions> versions;
  std::array<uint32_t, limits::kQueues + 1> waiting;
  std::array<uint32_t, limits::kClients> leases;  // By their worker's port.
  uint32_t returned_leases;                       // Their workers have gone.
  OrphanCount orphans;
  std::array<uint32_t, limits::kShownAmounts> shown_amounts;  // Their refs, by row.
  uint64_t amount_rows_tried;
  uint32_t amounts_edition;
};

}  // namespace agentgpu::device

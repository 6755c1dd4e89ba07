// The team's own copy of `shm::Census`. `Census` keeps it up to date and publishes it.
#pragma once

#include <array>
#include <cstdint>

#include "shm/status.hpp"

namespace agentgpu::device {

struct CensusCounts {
  std::array<shm::Census::Version, limits::kVersions> versions;
  std::array<uint32_t, limits::kQueues + 1> waiting;
  std::array<uint32_t, limits::kClients> leases;  // By their worker's port.
  uint32_t returned_leases;                       // Their workers have gone.
};

}  // namespace agentgpu::device

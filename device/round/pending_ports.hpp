// The ports that a round has something for, so that its end need not look at all the others.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

// One lane for each port, in any section before `Publisher::publish_indexes`.
template <typename Team>
AGENTGPU_RARE void mark_pending(const Shard& shard, Port& port) {
  if (port.is_pending) return;
  port.is_pending = true;
  next_in<Team>(shard.scratch->pending_ports, shard.state->pending_port_count) =
      static_cast<uint16_t>(&port - shard.ports);
}

}  // namespace agentgpu::device

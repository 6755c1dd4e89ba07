// The ports that a round has something for, so that its end need not look at all the others.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

// One lane for each port, in any phase before `Publisher::commit`.
template <typename Team>
AGENTGPU_RARE void address(const Shard& shard, Port& port) {
  if (port.is_addressed) return;
  port.is_addressed = true;
  next_in<Team>(shard.scratch->addressees, shard.state->addressee_count) =
      static_cast<uint16_t>(&port - shard.ports);
}

}  // namespace agentgpu::device

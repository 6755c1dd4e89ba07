// The ends of a relayed connection: a client's socket on its machine, and the daemon's on the leader.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cluster/peers/peer.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::daemon {

struct Message {
  static Message refusal(shm::Refusal refusal, std::string_view cause);
  // From the body of a frame. Throws `Broken`.
  static Message unpack(std::string_view bytes);
  [[nodiscard]] std::string packed() const;

  // Returns whether the other side is still there.
  bool send(int socket) const;

  shm::MessageHeader header;
  std::string body = {};
  std::vector<shm::Descriptor> files = {};
};

// From a blocking socket. Throws `Broken` if that closes, or `stop_fd` is readable, or nothing comes in time.
// Throws `Refused` for what is no message of this version.
Message receive_message(int socket, int stop_fd, int wait_ms = -1);

// Reads the bells, and returns whether the other side is still there.
bool drain_bells(int socket);

// Passes bytes both ways until one end closes, and then closes the other. Throws `Broken` if only the peer's
// connection fails.
void relay_bytes(int socket, cluster::Peer& peer);

}  // namespace agentgpu::daemon

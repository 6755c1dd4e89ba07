// The ends of a relayed connection: a client's socket on its machine, and the daemon's on the leader.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cluster/peers/peer.hpp"
#include "daemon/socket/requests.hpp"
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

Refused evicted_client();

// These throw `Broken` if the socket closes, or `stop_fd` is readable. The first is for the daemon's blocking
// end.
Message receive_reply(int socket, int stop_fd);
// A client is not trusted: it gets a few seconds, and can pass no descriptor. Throws `Refused` for a bad
// header.
Message receive_request(int socket, int stop_fd);

// Reads the bells, and returns whether the other side is still there.
bool drain_bells(int socket);

// Passes bytes both ways until one end closes, and then closes the other. Throws `Broken` if only the peer's
// connection fails.
void relay_bytes(int socket, cluster::Peer& peer);

}  // namespace agentgpu::daemon

// The address at which a machine takes its peers' connections.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shm/descriptor.hpp"

namespace agentgpu::cluster {

struct Address {
  // "HOST:PORT", "HOST" or ":PORT", with an IPv6 host in brackets. Throws std::invalid_argument.
  static Address parse(std::string_view text);
  [[nodiscard]] std::string text() const;

  std::string host = {};  // Empty for one that is yet to be chosen.
  uint16_t port = 0;      // Likewise.
};

// The address from which that socket reaches the database. If the database or its pooler is on this machine,
// it is the first address of an interface that leads elsewhere.
std::string likely_host(int database_socket);

// Fills in the port. If the host is none of this machine's, as behind NAT, it listens on all of them.
shm::Descriptor listen_at(Address& address);

// These are non-blocking. The first is none if no connection waits.
shm::Descriptor accept_peer(int listener);
// Throws `Broken`, also once `stop_fd` is readable.
shm::Descriptor connect_to(const Address& address, int stop_fd, int64_t wait_ns);

// For the log.
std::string other_end_of(int socket);

}  // namespace agentgpu::cluster

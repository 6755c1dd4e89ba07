// Attaching to a daemon, a reply at a time, so that the caller decides how long to wait.
#pragma once

#include <cstdint>
#include <string>

#include "client/connection.hpp"
#include "client/fork.hpp"
#include "shm/catalog.hpp"

namespace agentgpu::client {

// What a daemon gives a client.
struct Grant {
  Connection connection;
  Uninherited rings = {};
  shm::Mapped<const shm::Catalog> catalog = {};
  Uninherited catalog_file = {};
  Uninherited lock = {};   // For a new client of a durable daemon.
  uint64_t client_id = 0;  // 0 if the daemon has no journal.
};

class Handshake {
 public:
  // `client_id` is 0 for a new client.
  Handshake(Connection connection, uint64_t client_id);

  // Takes the replies that come by `until_ns`. Returns whether the client is attached.
  bool proceed(int64_t until_ns);
  Grant take() { return std::move(grant_); }

  [[nodiscard]] int fd() const { return grant_.connection.fd(); }

 private:
  void map_memory(const NoFork& scope);
  void take_identity(const NoFork& scope);

  Grant grant_;
  bool has_mapped_ = false;
};

// The whole handshake of a new client.
Grant attach(const std::string& socket);

}  // namespace agentgpu::client

// This machine's clients, for whom it vouches whether or not they are connected. Any thread may use it.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "daemon/storage/client_locks.hpp"

namespace agentgpu::daemon {

class LocalClients {
 public:
  // While one exists, the end of its client is not reported: its connection may still have inputs to pass on.
  class Relaying {
   public:
    // For a new client, if the id is 0. Throws `Refused` for one that is not this machine's.
    Relaying(LocalClients& clients, uint64_t id);
    Relaying(const Relaying&) = delete;
    Relaying& operator=(const Relaying&) = delete;
    ~Relaying();

    ClientLocks::Lock lock;  // Only a new client's has a file.

   private:
    LocalClients& clients_;
  };

  // It takes on those of the last daemon on this socket.
  explicit LocalClients(const std::string& socket);

  // Throws `Refused` unless it is one of them.
  void require(uint64_t id);
  // They can't come back, and hear that the database has lost commits.
  void end_all();
  // The body of a kVouch. Each client that has ended is in only one.
  std::string vouch();

 private:
  struct Client {
    uint32_t relays = 0;
    bool is_ended = false;
  };

  ClientLocks locks_;
  std::mutex mutex_;
  std::map<uint64_t, Client> clients_;
  bool has_lost_commits_ = false;
};

}  // namespace agentgpu::daemon

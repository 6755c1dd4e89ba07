// What the engine's thread sleeps on: the clients' sockets, a timer, and a call from another thread. It reads
// the sockets itself, so that a doorbell wakes one thread and not two.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "daemon/poller.hpp"
#include "shm/segment.hpp"

namespace agentgpu::daemon {

class Doorbells {
 public:
  Doorbells();

  // These three are for one thread at a time. The socket and the segments must last until `remove`.
  void add(uint32_t port, int socket, std::span<shm::Segment> segments);
  void remove(uint32_t port);
  // Reads what the last `sleep_until` or `look` found, and returns whether a client rang. One that sent
  // anything but bells is dropped.
  bool answer();

  // For the thread that answers. Clients may be added and removed meanwhile. It may return early.
  void sleep_until(int64_t until_ns);
  void look() { ready_ = poller_.wait(0); }

  // From any thread. Ends a sleep, or else the next one.
  void interrupt() const;

 private:
  // The tokens below these are ports.
  enum : Poller::Token { kInterrupt = limits::kClients, kTimer };

  struct Client {
    int socket = -1;
    std::span<shm::Segment> segments = {};
  };

  bool answer(uint32_t port);

  Poller poller_;
  shm::Descriptor interrupt_;
  shm::Descriptor timer_;
  int64_t timer_ns_ = INT64_MAX;  // When it fires. It is set anew once it has.
  std::vector<Client> clients_;   // By port.
  std::vector<Poller::Token> ready_;
};

}  // namespace agentgpu::daemon

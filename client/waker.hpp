// One descriptor for an event loop, which outlasts the sockets of a daemon that restarts.
#pragma once

#include <cstdint>

#include "client/connection.hpp"
#include "client/fork.hpp"

namespace agentgpu::client {

class Waker {
 public:
  Waker();

  [[nodiscard]] int fd() const { return epoll_.fd(); }

  // It is readable while this socket is. -1 is none.
  void follow(int socket);
  // Or has room to be written to.
  void await_room(bool is_awaited);
  // And also from this time on.
  void wake_at(int64_t time_ns);

 private:
  Uninherited epoll_;
  Uninherited timer_;
  int socket_ = -1;
  bool awaits_room_ = false;
  int64_t time_ns_ = kNeverNs;
};

}  // namespace agentgpu::client

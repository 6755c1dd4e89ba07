// Waits for descriptors with epoll. It is level-triggered: a descriptor is reported for as long as it is
// ready or hung up.
#pragma once

#include <cstdint>
#include <vector>

#include "shm/descriptor.hpp"

namespace agentgpu::daemon {

class Poller {
 public:
  // The caller's name for a descriptor.
  using Token = uint64_t;
  enum class Until { kReadable, kWritable, kHungUp };

  Poller();

  // Readable while `wait` has something to report.
  [[nodiscard]] int fd() const { return epoll_.get(); }

  // At first it waits until the descriptor is readable.
  void watch(int fd, Token token);
  void change(int fd, Token token, Until until);
  void forget(int fd);

  // May return early, and with nothing. A negative timeout has no end.
  std::vector<Token> wait(int timeout_ms);

 private:
  void control(int operation, int fd, Token token, Until until);

  shm::Descriptor epoll_;
};

}  // namespace agentgpu::daemon

#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace agentgpu::daemon {

// Tells which descriptors are readable or hung up, for as long as they are.
class Poller {
 public:
  // Names a descriptor. Not 0, and never used for a second one.
  using Token = uint64_t;

  virtual ~Poller() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  virtual void watch(int fd, Token token) = 0;
  virtual void forget(int fd, Token token) = 0;
  // May return early, and with nothing. A negative timeout has no end.
  virtual std::vector<Token> wait(int timeout_ms) = 0;
};

// On io_uring or, where that is refused, as it is in many containers, on epoll.
std::unique_ptr<Poller> make_poller();

}  // namespace agentgpu::daemon

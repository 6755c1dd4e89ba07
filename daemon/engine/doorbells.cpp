#include "daemon/engine/doorbells.hpp"

#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#include <array>
#include <string_view>
#include <utility>

#include "shm/atomics.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::daemon {

Doorbells::Doorbells()
    : interrupt_(shm::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd")),
      timer_(shm::checked(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "cannot create a timer")),
      clients_(limits::kClients) {
  poller_.watch(interrupt_.get(), kInterrupt);
  poller_.watch(timer_.get(), kTimer);
}

void Doorbells::add(uint32_t port, int socket, std::span<shm::Segment> segments) {
  poller_.watch(socket, port);
  clients_[port] = {socket, segments};
}

void Doorbells::remove(uint32_t port) {
  if (const int socket = std::exchange(clients_[port], {}).socket; socket >= 0) poller_.forget(socket);
}

// Setting a timer costs about as much as the sleep itself, and most sleeps end by a bell. So one that is set
// too early stays.
void Doorbells::sleep_until(int64_t until_ns) {
  if (until_ns < timer_ns_) {
    const itimerspec setting{.it_interval = {},
                             .it_value = {until_ns / 1'000'000'000, until_ns % 1'000'000'000}};
    shm::checked(::timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr), "cannot set a timer");
    timer_ns_ = until_ns;
  }
  ready_ = poller_.wait(-1);
}

void Doorbells::interrupt() const { ::eventfd_write(interrupt_.get(), 1); }

bool Doorbells::answer() {
  bool has_rung = false;
  for (const Poller::Token token : ready_) {
    if (token == kTimer) {
      timer_ns_ = INT64_MAX;
    } else if (token == kInterrupt) {
      eventfd_t count = 0;
      ::eventfd_read(interrupt_.get(), &count);
    } else {
      has_rung |= answer(static_cast<uint32_t>(token));
    }
  }
  ready_.clear();
  return has_rung;
}

// The socket loop sees a hang-up too, and detaches the client.
bool Doorbells::answer(uint32_t port) {
  const Client client = clients_[port];
  if (client.socket < 0) return false;
  std::array<char, 1024> buffer;
  const ssize_t got = ::recv(client.socket, buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (got > 0) {
    if (std::string_view(buffer.data(), got).find_first_not_of(shm::kBell) == std::string_view::npos)
      return true;
    // Pairs with the acquire in `Channel::closure`.
    for (shm::Segment& segment : client.segments)
      shm::store(segment.closure, static_cast<uint32_t>(shm::Closure::kBadDoorbell),
                 std::memory_order_release);
    ::shutdown(client.socket, SHUT_RD);  // To the socket loop, that is a hang-up.
  }
  remove(port);
  return false;
}

}  // namespace agentgpu::daemon

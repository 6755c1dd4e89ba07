#include "daemon/poller.hpp"

#include <sys/epoll.h>

#include <array>

namespace agentgpu::daemon {

Poller::Poller() : epoll_(shm::checked(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll")) {}

void Poller::watch(int fd, Token token) { control(EPOLL_CTL_ADD, fd, token, Until::kReadable); }

void Poller::change(int fd, Token token, Until until) { control(EPOLL_CTL_MOD, fd, token, until); }

void Poller::forget(int fd) { ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

std::vector<Poller::Token> Poller::wait(int timeout_ms) {
  std::array<epoll_event, 256> events;
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
  if (count < 0 && errno == EINTR) return {};
  std::vector<Token> ready(shm::checked(count, "cannot wait on epoll"));
  for (size_t i = 0; i < ready.size(); ++i) ready[i] = events[i].data.u64;
  return ready;
}

void Poller::control(int operation, int fd, Token token, Until until) {
  const uint32_t events = until == Until::kReadable   ? EPOLLIN
                          : until == Until::kWritable ? EPOLLOUT
                                                      : EPOLLRDHUP;
  epoll_event event{.events = events, .data = {.u64 = token}};
  shm::checked(::epoll_ctl(epoll_.get(), operation, fd, &event), "cannot watch a socket");
}

}  // namespace agentgpu::daemon

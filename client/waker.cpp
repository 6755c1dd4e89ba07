#include "client/waker.hpp"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <algorithm>

namespace agentgpu::client {
namespace {

void watch(int epoll, int fd) {
  epoll_event event{.events = EPOLLIN, .data = {}};
  shm::checked(::epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event), "cannot watch a descriptor");
}

}  // namespace

Waker::Waker() {
  const NoFork scope;
  const auto keep = [&](int fd) {
    return Uninherited(scope, shm::Descriptor(shm::checked(fd, "cannot make a descriptor to wait on")));
  };
  epoll_ = keep(::epoll_create1(EPOLL_CLOEXEC));
  timer_ = keep(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
  watch(fd(), timer_.fd());
}

void Waker::follow(int socket) {
  // This fails if the last one has been closed, which took it out. The new one may have its number.
  if (socket_ >= 0) ::epoll_ctl(fd(), EPOLL_CTL_DEL, socket_, nullptr);
  socket_ = socket;
  awaits_room_ = false;
  if (socket_ >= 0) watch(fd(), socket_);
}

void Waker::await_room(bool is_awaited) {
  if (std::exchange(awaits_room_, is_awaited) == is_awaited) return;
  epoll_event event{.events = is_awaited ? EPOLLIN | EPOLLOUT : uint32_t{EPOLLIN}, .data = {}};
  shm::checked(::epoll_ctl(fd(), EPOLL_CTL_MOD, socket_, &event), "cannot watch a descriptor");
}

void Waker::wake_at(int64_t time_ns) {
  if (time_ns == time_ns_) return;
  // Setting a timer forgets that it has fired, and a time of 0 stops it.
  const int64_t set_ns = time_ns == kNeverNs ? 0 : std::max<int64_t>(time_ns, 1);
  const itimerspec setting{.it_interval = {}, .it_value = timespec_of(set_ns)};
  shm::checked(::timerfd_settime(timer_.fd(), TFD_TIMER_ABSTIME, &setting, nullptr), "cannot set a timer");
  time_ns_ = time_ns;
}

}  // namespace agentgpu::client

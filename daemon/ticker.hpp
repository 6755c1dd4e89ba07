// A timer for the socket loop: a descriptor that becomes readable once in each period.
#pragma once

#include <sys/timerfd.h>

#include <chrono>
#include <cstdint>

#include "shm/descriptor.hpp"

namespace agentgpu::daemon {

class Ticker {
 public:
  explicit Ticker(std::chrono::nanoseconds period)
      : timer_(shm::checked(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK),
                            "cannot create a timer")) {
    const timespec time{period.count() / 1'000'000'000, period.count() % 1'000'000'000};
    const itimerspec schedule{.it_interval = time, .it_value = time};
    shm::checked(::timerfd_settime(fd(), 0, &schedule, nullptr), "cannot start a timer");
  }

  [[nodiscard]] int fd() const { return timer_.get(); }

  // Whether a period has ended since the last call.
  [[nodiscard]] bool take() const {
    uint64_t periods = 0;
    return ::read(fd(), &periods, sizeof periods) > 0;
  }

 private:
  shm::Descriptor timer_;
};

}  // namespace agentgpu::daemon

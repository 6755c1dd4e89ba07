// What a machine's threads use to wake, start and await each other.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <thread>

#include "shm/descriptor.hpp"

namespace agentgpu::daemon {

// A flag that can be polled.
class Event {
 public:
  [[nodiscard]] int fd() const { return fd_.get(); }
  void raise() const { ::eventfd_write(fd(), 1); }
  void clear() const {
    eventfd_t count = 0;
    ::eventfd_read(fd(), &count);
  }
  // Returns whether it is raised.
  bool wait(int64_t wait_ns) const {
    pollfd watched{fd(), POLLIN, 0};
    wait_ns = std::max<int64_t>(wait_ns, 0);
    const timespec limit{wait_ns / 1'000'000'000, wait_ns % 1'000'000'000};
    return ::ppoll(&watched, 1, &limit, nullptr) > 0;
  }

 private:
  shm::Descriptor fd_{shm::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an eventfd")};
};

// A thread for each connection. When it goes, it raises `stop` and waits for them all.
class ConnectionThreads {
 public:
  ConnectionThreads() = default;
  ConnectionThreads(const ConnectionThreads&) = delete;
  ConnectionThreads& operator=(const ConnectionThreads&) = delete;
  ~ConnectionThreads() {
    stop_.raise();
    std::unique_lock lock(mutex_);
    all_ended_.wait(lock, [this] { return count_ == 0; });
  }

  [[nodiscard]] const Event& stop() const { return stop_; }

  // `work` must not throw. Returns false, and drops it, if the system has no thread to spare.
  template <typename Work>
  bool start(Work work) try {
    const std::scoped_lock lock(mutex_);
    std::thread([this, kept = std::optional(std::move(work))]() mutable {
      (*kept)();
      kept.reset();
      const std::scoped_lock ending(mutex_);
      if (--count_ == 0) all_ended_.notify_all();
    }).detach();
    ++count_;
    return true;
  } catch (const std::system_error&) {
    return false;
  }

 private:
  Event stop_;
  std::mutex mutex_;
  std::condition_variable all_ended_;
  size_t count_ = 0;
};

}  // namespace agentgpu::daemon

// What the probes share on the host: waiting, and owners of CUDA's resources.
#pragma once

#include <atomic>
#include <chrono>

#include "perf/gpu_probes/errors.hpp"
#include "perf/gpu_probes/kernels.hpp"
#include "shm/atomics.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::probes {

int attribute(cudaDeviceAttr which);

// Far longer than any one step of a probe takes on a working machine.
inline constexpr int64_t kPatienceNs = 5'000'000'000;

// Returns false if it ran out of patience. It seldom reads the clock, so as not to blur short waits.
template <typename Condition>
[[nodiscard]] bool spin_until(Condition holds) {
  int64_t deadline_ns = 0;
  for (uint32_t spins = 1; !holds(); ++spins) {
    if (spins % 4096 != 0) continue;
    const int64_t now_ns = shm::monotonic_ns();
    if (deadline_ns == 0) deadline_ns = now_ns + kPatienceNs;
    if (now_ns > deadline_ns) return false;
  }
  return true;
}

template <typename Work>
int64_t time_ns(Work work) {
  const int64_t start_ns = shm::monotonic_ns();
  work();
  return shm::monotonic_ns() - start_ns;
}

class Stream {
 public:
  Stream() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cannot create a stream"); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { cudaStreamDestroy(stream_); }

  template <typename Launcher, typename... Arguments>
  void launch(Launcher launcher, Arguments... arguments) const {
    launcher(arguments..., stream_);
    check(cudaGetLastError(), "cannot launch a kernel");
  }
  [[nodiscard]] cudaError_t finish() const { return cudaStreamSynchronize(stream_); }
  [[nodiscard]] cudaStream_t get() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

// Keeps host memory pinned and visible to the GPU.
class Registration {
 public:
  Registration(void* host, size_t bytes);
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() { cudaHostUnregister(host_); }

  [[nodiscard]] void* device_address() const;

 private:
  void* host_;
};

// A `T` that the GPU sees too, made in the order in which the daemon makes a client's rings.
template <typename T>
class Shared {
 public:
  T& operator*() const { return *mapping_; }
  T* operator->() const { return mapping_.get(); }
  [[nodiscard]] T* on_device() const { return static_cast<T*>(registration_.device_address()); }

 private:
  static shm::Mapped<T> map_sealed() {
    const shm::Descriptor memfd = shm::create_memfd("probe", sizeof(T));
    shm::Mapped<T> mapping(memfd, shm::Access::kReadWrite);
    shm::seal_writes(memfd);
    return mapping;
  }

  shm::Mapped<T> mapping_ = map_sealed();
  Registration registration_{mapping_.get(), sizeof(T)};
};

// Stops a kernel on every way out of a scope, since releasing its memory would wait for it.
class Resident {
 public:
  Resident(const Stream& stream, uint32_t& stop_flag) : stream_(stream), stop_flag_(stop_flag) {}
  Resident(const Resident&) = delete;
  Resident& operator=(const Resident&) = delete;
  ~Resident() {
    ask_to_stop();
    static_cast<void>(stream_.finish());
  }

  // Relaxed, since the flag publishes nothing.
  void ask_to_stop() const { shm::store(stop_flag_, Mailbox::kStop, std::memory_order_relaxed); }
  void stop() const {
    ask_to_stop();
    check(stream_.finish(), "the kernel failed");
  }

 private:
  const Stream& stream_;
  uint32_t& stop_flag_;
};

// Sends a number to the `echo` kernel, and returns whether it came back. Pairs with the orders there.
[[nodiscard]] inline bool exchange(Mailbox& mailbox, uint32_t number) {
  shm::store(mailbox.ping, number, std::memory_order_release);
  return spin_until([&] { return shm::load(mailbox.pong, std::memory_order_acquire) == number; });
}

// The `echo` kernel, resident for as long as this lives.
class Echo : public Resident {
 public:
  Echo(const Stream& stream, const Shared<Mailbox>& mailbox, bool tells_time = false);

  void round_trip();

 private:
  Mailbox& mailbox_;
  uint32_t sent_ = 0;
};

}  // namespace agentgpu::probes

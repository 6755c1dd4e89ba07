// Host access to words that another process, or a GPU, also uses.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <type_traits>

namespace agentgpu::shm {

template <typename T>
T load(const T& word, std::memory_order order) {
  // atomic_ref<const T> comes only with C++26. A load does not write, so read-only pages are safe.
  return std::atomic_ref<T>(const_cast<T&>(word)).load(order);
}

template <typename T>
void store(T& word, std::type_identity_t<T> value, std::memory_order order) {
  std::atomic_ref<T>(word).store(value, order);
}

// Orders a store before a later load: what each side of a sleep handshake needs.
inline void full_fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

// One turn of a spin loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The clock of every time in shared memory: CLOCK_MONOTONIC.
inline int64_t monotonic_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The same, but it also runs while the machine is suspended.
inline int64_t boot_ns() {
  timespec now{};
  ::clock_gettime(CLOCK_BOOTTIME, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace agentgpu::shm

// Ids and keys that nobody can guess.
#pragma once

#include <sys/random.h>

#include <cstdint>

#include "shm/descriptor.hpp"

namespace agentgpu::cluster {

template <typename T>
T random_bytes() {
  static_assert(sizeof(T) <= 256, "only then does the kernel always give all of them");
  T value;
  shm::checked(::getrandom(&value, sizeof value, 0), "cannot get random bytes");
  return value;
}

// It is above 0, and fits a bigint.
inline int64_t random_id() { return static_cast<int64_t>(random_bytes<uint64_t>() >> 1 | 1); }

}  // namespace agentgpu::cluster

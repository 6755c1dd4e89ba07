#pragma once

#include <array>

#include "shm/policy.hpp"

namespace agentgpu::test {

// One of the policies under which no time passes. With a deadline of 0 an event waits only until the other
// inputs of its moment are in. So steps are reordered and released in every way, but decide as ever.
constexpr shm::Policy timeless_policy(uint64_t seed) {
  using enum shm::Policy::Kind;
  constexpr std::array kKinds{kCohort, kWindow, kCohort, kEager};
  if (seed % 2 == 1) return shm::kDefaultPolicy;
  const auto min_batch = static_cast<uint32_t>(1 + seed / 8 % 5);
  return {kKinds.at(seed / 2 % kKinds.size()), min_batch, seed % 3 == 0 ? min_batch + 2 : limits::kCohort, 0};
}

}  // namespace agentgpu::test

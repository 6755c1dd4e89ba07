// The words in host memory through which the host and a running team talk.
#pragma once

#include <array>
#include <cstdint>

#include "shm/segment.hpp"

namespace agentgpu::device {

struct Control {
  enum Command : uint32_t {
    kStop = 1,
    kPark = 2,
    kAwaitCommit = 4,  // One is in flight, and a team that left would not step inputs meanwhile.
  };
  static constexpr uint32_t kLeave = kStop | kPark;

  alignas(shm::kApart) uint32_t commands;
  int64_t host_ns;                           // For `FollowingClock`.
  alignas(shm::kApart) int64_t next_due_ns;  // Written as the team leaves.
  int64_t heartbeat_ns;
  uint32_t is_quiet;  // The team would park if it were alone.
  // By port: its decision ring's tail, or one more if it was dropped. So the host finds those that have news
  // without touching every client's memory.
  alignas(shm::kApart) std::array<uint32_t, limits::kClients> news;
};

}  // namespace agentgpu::device

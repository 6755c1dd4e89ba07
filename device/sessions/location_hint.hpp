// A guess at where a session's record is, for prefetching it.
#pragma once

#include "device/sessions/session.hpp"

namespace agentgpu::device {

// It may be another session's, or out of date.
struct Hint {
  Session* record = nullptr;
  Ref ref = kNoRef;
  uint32_t last_byte = 0;

  // The record's cache lines from `First` on. One of four whole lines takes no loop.
  template <typename Team, uint32_t First>
  AGENTGPU_LANE void fetch_rest() const {
    constexpr uint32_t kUsualBytes = 4 * 64;
    if (last_byte == kUsualBytes - 1) {
      for (uint32_t at = 64 * First; at < kUsualBytes; at += 64) fetch_byte<Team>(at);
      return;
    }
    for (uint32_t at = 64 * First; at < last_byte; at += 64) fetch_byte<Team>(at);
    fetch_byte<Team>(last_byte);
  }

  // For a GPU, whose lines are twice as long. The first comes with the key in any case.
  template <typename Team>
  AGENTGPU_LANE void fetch_long_lines() const {
    constexpr int32_t kLineBytes = 128;
    for (auto at = static_cast<int32_t>(last_byte); at >= 0; at -= kLineBytes) fetch_byte<Team>(at);
  }

 private:
  template <typename Team>
  AGENTGPU_LANE void fetch_byte(uint32_t at) const {
    Team::prefetch_own(reinterpret_cast<const char*>(record) + at);
  }
};

}  // namespace agentgpu::device

// A guess at where a session's record is, for prefetching it a part at a time.
#pragma once

#include "device/sessions/session.hpp"

namespace agentgpu::device {

// It may be out of date, or made from a slot that has since been rewritten. Without a record it fetches
// nothing.
struct Hint {
  Session* record = nullptr;
  Ref ref = kNoRef;
  uint32_t last_byte = 0;

  // The record's cache lines [First, End).
  template <typename Team, uint32_t First, uint32_t End>
  AGENTGPU_LANE void fetch() const {
    for (uint32_t at = 64 * First; at < 64 * End && at <= last_byte; at += 64) fetch_byte<Team>(at);
  }

  // Those from `First` on. A record of up to four lines takes no loop.
  template <typename Team, uint32_t First>
  AGENTGPU_LANE void fetch_rest() const {
    constexpr uint32_t kUnrolled = arithmetic::max(First, 3U);
    fetch<Team, First, kUnrolled>();
    // Only a record of whole lines is known to start where a line does.
    for (uint32_t at = 64 * kUnrolled; at + 63 != last_byte && at < last_byte; at += 64)
      [[unlikely]] fetch_byte<Team>(at);
    fetch_byte<Team>(last_byte);
  }

 private:
  template <typename Team>
  AGENTGPU_LANE void fetch_byte(uint32_t at) const {
    Team::prefetch_own(reinterpret_cast<const char*>(record) + at);
  }
};

}  // namespace agentgpu::device

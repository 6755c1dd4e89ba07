// Events with release times and routes: what `plan` analyses and `replay` sends.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace agentgpu::ctl::plan {

struct Event {
  int64_t time_ns;   // Not negative. Fixed windows start at 0.
  uint32_t route;    // An index into `Load::routes`.
  uint32_t session;  // Below `Load::sessions`.
};

struct Load {
  std::vector<Event> events;  // By time.
  std::vector<std::string> routes;
  uint32_t sessions = 0;    // That have an event here. In the primary load each event has its own.
  int64_t duration_ns = 0;  // Of recorded times, from the first event to the last.
};

}  // namespace agentgpu::ctl::plan

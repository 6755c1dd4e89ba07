// The settings and clocks of a runtime.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

#include "device/host/engine.hpp"
#include "journal/pairing.hpp"
#include "program/library.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::core {

struct Compaction {
  uint64_t slack_bytes = 16 << 20;  // What a journal may take beyond its share of the live state.
  uint32_t images_min = 1024;       // Sessions copied for each commit, and more if it has many steps.
};

inline int64_t system_wall_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

struct Options {
  device::Settings engine = {};
  std::function<program::Quota(const std::string& space)> quota_of = [](const std::string&) {
    return program::Quota{};
  };
  Compaction compaction = {};
  bool interprets_all = false;  // Also programs whose routes are compiled, so that tests can compare the two.
  // The clock that `run` and `run_at` go by. It may start anew with each runtime.
  std::function<int64_t()> host_ns = shm::monotonic_ns;
  // The date, by which recovery knows how long the daemon was down.
  std::function<int64_t()> wall_ns = system_wall_ns;
  // Opens the payload store that goes with a journal. It is called after recovery and before the first write,
  // and may throw. The pairing must outlive the runtime.
  std::function<journal::Pairing*(const journal::StorePosition&)> pair = [](const journal::StorePosition&) {
    return nullptr;
  };
};

}  // namespace agentgpu::core

// Keeps a kernel's stores from the host for as long as the memory model allows, so that a missing release or
// fence shows. A weak store waits until one of those follows it. An atomic one also arrives by itself, after
// a random delay, and so overtakes others.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <queue>
#include <unordered_map>
#include <utility>
#include <vector>

#include "tests/emulator/memory_order.hpp"

namespace agentgpu::emulator {

class StoreBuffer {
 public:
  // Of an aligned word. `due` is on the caller's own clock.
  void add(std::byte* word, uint32_t bytes, uint64_t value, const Actor& by, std::optional<uint64_t> due);

  // Each of these lets some stores through.
  void release(const Observer& by);  // Those that come before any of its lanes.
  void advance(uint64_t now) {
    while (!arrivals_.empty() && arrivals_.top().first <= now) deliver_next();
  }
  void before_load(std::byte* word);  // A thread sees its own.
  void drain();

  // For memory that is gone.
  void discard();

 private:
  // To some of 8 aligned bytes.
  struct Store {
    std::array<std::byte, 8> value{};
    uint32_t bytes = 0;  // A bit for each.
    Actor by;
    std::optional<uint64_t> due;
  };
  using Arrival = std::pair<uint64_t, std::byte*>;

  static void deliver(std::byte* cell, const Store& store);
  void deliver_next();

  std::unordered_map<std::byte*, Store> stores_;
  std::priority_queue<Arrival, std::vector<Arrival>, std::greater<>> arrivals_;
};

}  // namespace agentgpu::emulator

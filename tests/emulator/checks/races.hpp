// Finds data races as the PTX memory model defines them: two accesses to one byte, of which one writes, that
// nothing orders and that are not atomic towards each other. The order in which they ran does not matter.
//
// Like ThreadSanitizer it keeps four accesses for each 8 bytes. So it can miss a race, but never invents one.
// Only barriers and launches count as order, which suits kernels whose blocks never wait for each other.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "tests/emulator/memory_order.hpp"

namespace agentgpu::emulator {

// To some of 8 aligned bytes. Its fields are narrow, since four of them should fill one cache line.
struct Access {
  static constexpr uint32_t kPcBits = 20;

  [[nodiscard]] Actor actor() const { return {since, lanes, block, warp}; }

  Time since : 41;
  uint64_t pc : kPcBits;
  uint64_t writes : 1;
  uint64_t scope : 2;
  Lanes lanes;
  uint16_t block;
  uint8_t warp;
  uint8_t bytes;  // A bit for each.
};
static_assert(sizeof(Access) == 16);

class AccessHistory {
 public:
  explicit AccessHistory(uint64_t bytes) : pages_(bytes / kPageBytes + 1) {}

  // Returns an earlier access that races with this one, or null.
  const Access* add(uint64_t position, const Observer& by, uint32_t pc, uint8_t bytes, bool writes, Scope scope);

 private:
  static constexpr uint64_t kPageBytes = 4096;

  struct alignas(64) Cell {
    std::array<Access, 4> accesses;
  };
  using Page = std::array<Cell, kPageBytes / 8>;

  std::vector<std::unique_ptr<Page>> pages_;
};

}  // namespace agentgpu::emulator

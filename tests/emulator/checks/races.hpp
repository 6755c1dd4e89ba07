// Finds data races as the PTX memory model defines them: two accesses to one byte, of which one writes, that
// nothing orders and that are not atomic towards each other. The order in which they ran does not matter.
//
// Like ThreadSanitizer it keeps four accesses for each 8 bytes. So it can miss a race.
// Only barriers and launches count as order, so blocks that waited for each other would seem to race.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "tests/emulator/memory_order.hpp"

namespace agentgpu::emulator {

// To some of 8 aligned bytes. It is packed, since four of them should fill one cache line.
class Access {
 public:
  Access() = default;
  // `bytes` has a bit for each.
  Access(const Actor& by, uint32_t pc, uint8_t bytes, bool writes, Scope scope)
      : when_(by.since << 28 | uint64_t{pc} << 8 | by.warp),
        kind_(uint32_t{by.block} << 16 | static_cast<uint32_t>(scope) << 9 | (writes ? 1U : 0U) << 8 | bytes),
        lanes_(by.lanes) {}

  [[nodiscard]] Actor actor() const { return {when_ >> 28, lanes_, block(), static_cast<uint8_t>(when_)}; }
  [[nodiscard]] uint32_t pc() const { return (when_ >> 8) % (1U << 20); }
  [[nodiscard]] uint16_t block() const { return static_cast<uint16_t>(kind_ >> 16); }
  [[nodiscard]] Scope scope() const { return static_cast<Scope>(kind_ >> 9 & 3); }
  [[nodiscard]] bool writes() const { return (kind_ >> 8 & 1) != 0; }
  [[nodiscard]] uint8_t bytes() const { return static_cast<uint8_t>(kind_); }

  // Whether they differ only in when, where in the code, and by which threads of the block they were made.
  [[nodiscard]] bool is_like(const Access& other) const { return kind_ == other.kind_; }
  [[nodiscard]] bool is_older_than(const Access& other) const { return when_ < other.when_; }

 private:
  uint64_t when_ = 0;
  uint32_t kind_ = 0;
  Lanes lanes_ = 0;
};

class AccessHistory {
 public:
  explicit AccessHistory(uint64_t bytes) : pages_(bytes / kPageBytes + 1) {}

  // Returns an earlier access that races with this one, or null.
  const Access* add(uint64_t position, const Observer& by, uint32_t pc, uint8_t bytes, bool writes,
                    Scope scope);

 private:
  static constexpr uint64_t kPageBytes = 4096;

  struct alignas(64) Cell {
    std::array<Access, 4> accesses;
  };
  using Page = std::array<Cell, kPageBytes / 8>;

  std::vector<std::unique_ptr<Page>> pages_;
};

}  // namespace agentgpu::emulator

// The shared amounts that the status page shows: those in use, as far as there is room.
#pragma once

#include <array>
#include <cstdint>

#include "shm/limits.hpp"

namespace agentgpu::shm {

struct AmountTable {
  struct Row {
    static constexpr uint32_t kKeyWords = limits::kKeyBytes / 8 + 1;

    // A row passes from one amount to another while it may be read, so the two halves must agree.
    static constexpr uint64_t checksum_with(uint64_t sum, uint64_t word) { return sum * 1'000'003 + word; }

    std::array<uint64_t, kKeyWords> key;  // It ends in a zero byte.
    uint64_t space;
    uint64_t checksum;  // From 1, over the key's words and the namespace. 0 if the row is free.
    int64_t spent;
    int64_t held;
    int64_t holders;
    int64_t waiting;
  };

  uint32_t edition;  // It changes after the rows have.
  uint32_t count;    // Of the rows that have ever been used.
  std::array<Row, limits::kShownAmounts> rows;
};

}  // namespace agentgpu::shm

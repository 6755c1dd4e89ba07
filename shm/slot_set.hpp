// A bit set over the slots of an input ring.
#pragma once

#include <array>
#include <cstdint>

#include "shm/limits.hpp"

namespace agentgpu::shm {

// Some of an input ring's slots, named by their positions. Zeros are the empty set.
struct SlotSet {
  static constexpr uint32_t kWords = limits::kInputSlots / 64;

  std::array<uint64_t, kWords> words;

  static constexpr uint64_t bit_of(uint32_t position) { return uint64_t{1} << position % 64; }
  constexpr uint64_t& word_of(uint32_t position) { return words[position / 64 % kWords]; }
  // Bit 0 is that position's, and the others are those after it in its word.
  [[nodiscard]] constexpr uint64_t bits_from(uint32_t position) const {
    return words[position / 64 % kWords] >> position % 64;
  }
  [[nodiscard]] constexpr bool has(uint32_t position) const { return (bits_from(position) & 1) != 0; }
  [[nodiscard]] constexpr bool is_empty() const { return words == SlotSet{}.words; }

  static constexpr SlotSet range(uint32_t first, uint32_t count) {
    SlotSet set{};
    while (count > 0) {
      const uint32_t rest_of_word = 64 - first % 64;
      const uint32_t bits = count < rest_of_word ? count : rest_of_word;
      set.word_of(first) |= ~uint64_t{0} >> (64 - bits) << first % 64;
      first += bits;
      count -= bits;
    }
    return set;
  }
};

}  // namespace agentgpu::shm

// Packs lists of 64-bit numbers: first their lengths, in four bits each, then their bytes without the leading
// zeros. Unlike with varints, no length depends on the byte before it, so neither direction has a branch.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

namespace agentgpu::core {

static_assert(std::endian::native == std::endian::little);

// What `pack` may write, and what `unpack` may read of any bytes, for so many numbers.
constexpr size_t packing_room(size_t count) { return 16 * count + 24; }

// Returns the end.
[[gnu::always_inline]] inline char* pack(std::span<const int64_t> numbers, char* out) {
  char* lengths = out;
  out += (numbers.size() + 1) / 2;
  const auto put = [&out](int64_t number) {
    const auto bits = static_cast<uint64_t>(number);
    const auto length = static_cast<uint32_t>(std::bit_width(bits | 1) + 7) / 8 - (bits == 0 ? 1 : 0);
    std::memcpy(out, &bits, sizeof bits);
    out += length;
    return length;
  };
  size_t i = 0;
  for (; i + 1 < numbers.size(); i += 2) {
    const uint32_t first = put(numbers[i]);
    *lengths++ = static_cast<char>(first | put(numbers[i + 1]) << 4);
  }
  if (i < numbers.size()) *lengths = static_cast<char>(put(numbers[i]));
  return out;
}

// Returns the end.
[[gnu::always_inline]] inline const char* unpack(const char* in, std::span<int64_t> numbers) {
  static constexpr auto kMasks = [] {
    std::array<uint64_t, 16> masks{};
    for (uint32_t length = 1; length <= 8; ++length) masks[length] = masks[length - 1] << 8 | 0xFF;
    return masks;
  }();
  const char* lengths = in;
  in += (numbers.size() + 1) / 2;
  const auto take = [&in](uint32_t length) {
    uint64_t bits = 0;
    std::memcpy(&bits, in, sizeof bits);
    bits &= kMasks[length];
    in += length;
    return static_cast<int64_t>(bits);
  };
  size_t i = 0;
  for (; i + 1 < numbers.size(); i += 2) {
    const auto pair = static_cast<uint8_t>(*lengths++);
    numbers[i] = take(pair & 15U);
    numbers[i + 1] = take(pair >> 4U);
  }
  if (i < numbers.size()) numbers[i] = take(*lengths & 15);
  return in;
}

}  // namespace agentgpu::core

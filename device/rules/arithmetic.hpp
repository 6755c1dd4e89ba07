// The language's operators. None of them can fail.
#pragma once

#include <cstdint>

#include "shm/records.hpp"

namespace agentgpu::arithmetic {

// By value, unlike std::min: device code cannot take a reference to a host constant.
template <typename T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

constexpr int64_t extreme(bool negative) { return negative ? INT64_MIN : INT64_MAX; }

constexpr int64_t add(int64_t a, int64_t b) {
#ifndef __CUDACC__
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) [[unlikely]]
    return extreme(a < 0);
  return sum;
#else
  const auto sum = static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  return ((a ^ sum) & (b ^ sum)) < 0 ? extreme(a < 0) : sum;
#endif
}

constexpr int64_t subtract(int64_t a, int64_t b) {
#ifndef __CUDACC__
  int64_t difference = 0;
  if (__builtin_sub_overflow(a, b, &difference)) [[unlikely]]
    return extreme(a < 0);
  return difference;
#else
  const auto difference = static_cast<int64_t>(static_cast<uint64_t>(a) - static_cast<uint64_t>(b));
  return ((a ^ b) & (a ^ difference)) < 0 ? extreme(a < 0) : difference;
#endif
}

constexpr int64_t multiply(int64_t a, int64_t b) {
  const __int128_t product = static_cast<__int128_t>(a) * b;
  const auto low = static_cast<int64_t>(product);
  return product == low ? low : extreme(product < 0);
}

constexpr int64_t divide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  return b == -1 ? subtract(0, a) : a / b;
}

constexpr int64_t remainder(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

constexpr int64_t shift_right(int64_t a, int64_t count) {
  return a >> min<int64_t>(max<int64_t>(count, 0), 63);
}

constexpr int64_t shift_left(int64_t a, int64_t count) {
  const int64_t bits = min<int64_t>(max<int64_t>(count, 0), 63);
  const auto shifted = static_cast<int64_t>(static_cast<uint64_t>(a) << bits);
  return shifted >> bits == a ? shifted : extreme(a < 0);
}

// SplitMix64's finalizer.
constexpr uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58'476D'1CE4'E5B9;
  x = (x ^ x >> 27) * 0x94D0'49BB'1331'11EB;
  return x ^ x >> 31;
}

// A function of its arguments alone, so the order in which expressions are evaluated is free.
constexpr int64_t random(int64_t bound, int64_t salt, shm::Key key, uint32_t history) {
  if (bound < 1) return 0;
  const uint64_t bits = mix(mix(mix(key.low ^ static_cast<uint64_t>(salt)) ^ key.high) + history);
  return static_cast<int64_t>(bits % static_cast<uint64_t>(bound));
}

}  // namespace agentgpu::arithmetic

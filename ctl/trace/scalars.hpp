// Ids, times and counts, in the ways that exporters write them.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

#include "ctl/trace/value.hpp"

namespace agentgpu::ctl::trace {

// Empty unless all of `text` is the number.
template <typename Number>
std::optional<Number> number_in(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

inline constexpr std::string_view kHexDigits = "0123456789abcdef";
inline constexpr std::string_view kBase64Digits =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

struct TraceId {
  std::array<char, 16> bytes;
  bool is_base64;
};

// From an id as it is printed: 32 hex digits in lower case, or base64.
std::optional<TraceId> trace_id_in(std::string_view text);

// Also from hex in capitals or after 0x, and from a JSON integer.
std::optional<TraceId> trace_id_of(Value value);

// The same number for one id in hex, in base64 or as a JSON integer; a hash of any other text; 0 for none.
uint64_t span_id_of(Value value);

enum class Unit : int64_t {
  kByMagnitude = 0,
  kNanosecond = 1,
  kMicrosecond = 1'000,
  kMillisecond = 1'000'000,
  kSecond = 1'000'000'000
};

// From a number in `unit`, ISO 8601 (UTC if it names no zone) or [seconds, nanoseconds]. Empty for null.
// Throws `BadRecord` for anything else.
std::optional<int64_t> nanoseconds_of(Value value, Unit unit);

// The unit that a date's magnitude implies. Empty unless it is a number.
std::optional<Unit> unit_of_date(Value value);

// Empty for what is no count: exporters write -1, null or "None" where they don't know.
std::optional<uint32_t> count_of(Value value);

}  // namespace agentgpu::ctl::trace

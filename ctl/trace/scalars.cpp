#include "ctl/trace/scalars.hpp"

#include <fmt/core.h>

#include <chrono>
#include <cmath>

#include "ctl/trace/input.hpp"
#include "ctl/trace/limits.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::trace {
namespace {

__extension__ using Wide = unsigned __int128;

constexpr int64_t kNsPerSecond = 1'000'000'000;
constexpr uint8_t kNoDigit = 0xFF;

using DigitValues = std::array<uint8_t, 256>;

constexpr DigitValues values_of(std::string_view digits, std::string_view other_case = {}) {
  DigitValues values{};
  values.fill(kNoDigit);
  for (const std::string_view alphabet : {digits, other_case}) {
    for (size_t value = 0; value < alphabet.size(); ++value)
      values[static_cast<uint8_t>(alphabet[value])] = static_cast<uint8_t>(value);
  }
  return values;
}

constexpr DigitValues kHexValues = values_of(kHexDigits, "0123456789ABCDEF");
constexpr DigitValues kBase64Values = values_of(kBase64Digits);

std::optional<Wide> from_digits(std::string_view text, const DigitValues& values, unsigned base) {
  Wide number = 0;
  for (const unsigned char c : text) {
    if (values[c] >= base) return std::nullopt;
    number = number * base + values[c];
  }
  return number;
}

// The last digit before the padding is only partly used.
std::optional<Wide> from_base64(std::string_view text, size_t bytes) {
  const size_t whole = bytes * 8 / 6;
  const size_t rest_bits = bytes * 8 % 6;
  if (text.size() != (bytes + 2) / 3 * 4 || text.find('=') != whole + 1 || !text.ends_with('='))
    return std::nullopt;
  const auto head = from_digits(text.substr(0, whole), kBase64Values, 64);
  const auto last = from_digits(text.substr(whole, 1), kBase64Values, 64);
  if (!head || !last || *last % (1U << (6 - rest_bits)) != 0) return std::nullopt;
  return *head << rest_bits | *last >> (6 - rest_bits);
}

std::optional<TraceId> id_from(std::optional<Wide> number, bool is_base64) {
  if (!number) return std::nullopt;
  TraceId id{{}, is_base64};
  for (size_t byte = id.bytes.size(); byte-- > 0; *number >>= 8) id.bytes[byte] = static_cast<char>(*number);
  return id;
}

// Python's SDK has ids as integers, and a program that passes them on may add ".0".
std::optional<Wide> from_decimal(std::string_view text) {
  if (text.ends_with(".0")) text.remove_suffix(2);
  return text.size() <= 39 ? from_digits(text, kHexValues, 10) : std::nullopt;
}

std::string_view without_0x(std::string_view text) { return text.substr(text.starts_with("0x") ? 2 : 0); }

// Reads ISO 8601 as exporters write it. The stream parser of Howard Hinnant's date takes eight times as long,
// refuses leap seconds, and lets in fields of one digit and zones such as +25:00.
class DateReader {
 public:
  explicit DateReader(std::string_view text) : text_(text) {}

  std::optional<int64_t> nanoseconds() {
    namespace chrono = std::chrono;
    const chrono::year year(number(4, 1970, 2250, "-"));
    const chrono::month month(number(2, 1, 12, "-"));
    const chrono::day day(number(2, 1, 31, "Tt "));
    const chrono::hours hours(number(2, 0, 23, ":"));
    const chrono::minutes minutes(number(2, 0, 59, ":"));
    const chrono::seconds seconds(number(2, 0, 60));
    const chrono::nanoseconds fraction(fraction_ns());
    const chrono::seconds zone(zone_s());
    if (!is_valid_ || !text_.empty()) return std::nullopt;
    // A day past the month's end counts on into the next month.
    const auto time = chrono::sys_days(year / month / day) + hours + minutes + seconds + fraction - zone;
    return time.time_since_epoch().count();
  }

 private:
  bool take(std::string_view choices) {
    const bool is_there = !text_.empty() && choices.find(text_.front()) != std::string_view::npos;
    if (is_there) text_.remove_prefix(1);
    return is_there;
  }

  int number(size_t digits, int least, int most, std::string_view separators = {}) {
    const std::string_view part = text_.substr(0, digits);
    const int value = number_in<int>(part).value_or(-1);
    text_.remove_prefix(part.size());
    is_valid_ &=
        part.size() == digits && value >= least && value <= most && (separators.empty() || take(separators));
    return value;
  }

  int64_t fraction_ns() {
    if (!take(".,")) return 0;
    int64_t fraction = 0;
    for (int64_t weight = kNsPerSecond / 10; !text_.empty() && text_[0] >= '0' && text_[0] <= '9';
         weight /= 10) {
      fraction += (text_[0] - '0') * weight;
      text_.remove_prefix(1);
    }
    return fraction;
  }

  int64_t zone_s() {
    const int sign = text_.starts_with('-') ? -1 : 1;
    if (take("Zz") || !take("+-")) return 0;
    const int hours = number(2, 0, 23);
    take(":");
    return sign * 60 * (hours * 60 + (text_.empty() ? 0 : number(2, 0, 59)));
  }

  std::string_view text_;
  bool is_valid_ = true;
};

// Dates from 1973 on differ by their number of digits in each unit.
int64_t unit_of_magnitude(long double number) {
  int64_t unit = kNsPerSecond;
  while (unit > 1 && number * unit >= 1e20L) unit /= 1000;
  return unit;
}

std::optional<int64_t> scaled(std::string_view text, Unit unit) {
  // A long double holds any 64-bit integer, but is slow to parse.
  const auto whole = number_in<int64_t>(text);
  const auto number = whole ? static_cast<long double>(*whole) : number_in<long double>(text);
  if (!number) return std::nullopt;
  const long double ns =
      *number * (unit == Unit::kByMagnitude ? unit_of_magnitude(*number) : static_cast<int64_t>(unit));
  if (std::isnan(ns) || ns < 0 || ns > kSecondsMax * kNsPerSecond) return std::nullopt;
  return std::llrint(ns);
}

std::optional<int64_t> from_pair(Value pair) {
  auto part = pair.begin();
  const auto seconds = scaled(pair.front().text(), Unit::kSecond);
  if (!seconds) return std::nullopt;
  ++part;
  const auto rest = part != pair.end() ? number_in<uint32_t>((*part).text()) : std::nullopt;
  return rest ? std::optional(*seconds + *rest) : std::nullopt;
}

}  // namespace

std::optional<TraceId> trace_id_in(std::string_view text) {
  if (text.ends_with('=')) return id_from(from_base64(text, 16), true);
  const bool is_lower_case = std::ranges::none_of(text, [](char c) { return c >= 'A' && c <= 'F'; });
  return text.size() == 32 && is_lower_case ? id_from(from_digits(text, kHexValues, 16), false)
                                            : std::nullopt;
}

std::optional<TraceId> trace_id_of(Value value) {
  const std::string_view hex = without_0x(value.text());
  if (value.kind() == Kind::kNumber || hex.size() > 32) return id_from(from_decimal(hex), false);
  return hex.size() == 32 ? id_from(from_digits(hex, kHexValues, 16), false) : trace_id_in(value.text());
}

uint64_t span_id_of(Value value) {
  const std::string_view text = without_0x(value.text());
  std::optional<Wide> number;
  if (value.text().ends_with('=')) {
    number = from_base64(value.text(), 8);
  } else if (value.kind() == Kind::kNumber || text.size() > 16) {
    number = from_decimal(text);
  } else {
    number = from_digits(text, kHexValues, 16);
  }
  return number ? static_cast<uint64_t>(*number) : std::hash<std::string_view>()(text);
}

std::optional<int64_t> nanoseconds_of(Value value, Unit unit) {
  if (!value) return std::nullopt;
  const std::string_view text = value.text();
  const bool is_date = text.size() > 4 && text[4] == '-';
  const auto ns = value.kind() == Kind::kArray ? from_pair(value)
                  : is_date                    ? DateReader(text).nanoseconds()
                                               : scaled(text, unit);
  if (!ns) {
    throw BadRecord(fmt::format(
        "{} is {} in the record that ends here; write a time since 1970, as a number or in ISO 8601",
        program::quote(value.name()), program::quote(text)));
  }
  return ns;
}

std::optional<Unit> unit_of_date(Value value) {
  const auto number = number_in<double>(value.text());
  return number ? std::optional(static_cast<Unit>(unit_of_magnitude(*number))) : std::nullopt;
}

std::optional<uint32_t> count_of(Value value) {
  const auto number = number_in<double>(value.text());
  if (!number || std::isnan(*number) || *number < 0 || *number > kCountMax) return std::nullopt;
  return static_cast<uint32_t>(*number);
}

}  // namespace agentgpu::ctl::trace

#include "shm/duration.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <stdexcept>

namespace agentgpu::shm {
namespace {

struct Unit {
  std::string_view name;
  int64_t ns;
};
constexpr std::array<Unit, 7> kUnits{{{"s", 1'000'000'000},
                                      {"ms", 1'000'000},
                                      {"us", 1'000},
                                      {"ns", 1},
                                      {"µs", 1'000},
                                      {"min", 60'000'000'000},
                                      {"h", 3'600'000'000'000}}};
constexpr double kDurationNsMax = 1000 * 3.6e12;  // A double still counts every nanosecond.

}  // namespace

int64_t parse_duration_ns(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, std::chars_format::fixed);
  const std::string_view name(std::find_if(end, text.end(), [](char c) { return c != ' '; }), text.end());
  const auto* const unit = std::ranges::find(kUnits, name, &Unit::name);
  if (error != std::errc{} || unit == kUnits.end()) {
    throw std::invalid_argument("a duration is a number and one of ns, us, ms, s, min and h, such as 50ms");
  }
  const double ns = number * static_cast<double>(unit->ns);
  if (ns >= 0 && ns <= kDurationNsMax) return std::llround(ns);
  throw std::invalid_argument("a duration is from 0 to 1000h");
}

std::string format_duration(int64_t ns) {
  const Unit& unit = *std::ranges::find_if(kUnits, [ns](const Unit& u) { return u.ns <= ns || u.ns == 1; });
  std::string fraction = std::to_string(unit.ns + ns % unit.ns).substr(1);
  fraction.erase(fraction.find_last_not_of('0') + 1);
  return std::to_string(ns / unit.ns) + (fraction.empty() ? "" : ".") + fraction + std::string(unit.name);
}

}  // namespace agentgpu::shm

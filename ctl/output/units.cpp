#include "ctl/output/units.hpp"

#include <fmt/format.h>

#include <array>

#include "ctl/output/text.hpp"

namespace agentgpu::ctl {
namespace {

std::string in_units(double number, const std::array<const char*, 5>& units) {
  size_t unit = 0;
  for (; number >= 999.5 && unit + 1 < units.size() && units[unit + 1] != nullptr; ++unit) number /= 1000;
  const bool is_whole = unit == 0 && number == static_cast<double>(static_cast<int64_t>(number));
  const int decimals = is_whole || number >= 99.95 ? 0 : number >= 9.995 ? 1 : 2;
  return fmt::format("{:.{}f}{}", number, decimals, units[unit]);
}

}  // namespace

std::string brief(double number) { return in_units(number, {"", "k", "M", "G"}); }

std::string brief_bytes(uint64_t bytes) {
  return in_units(static_cast<double>(bytes), {" B", " kB", " MB", " GB", " TB"});
}

std::string brief_time(int64_t ns) { return in_units(static_cast<double>(ns), {"ns", "us", "ms", "s"}); }

std::string brief_age(int64_t ns) {
  const int64_t s = ns / 1'000'000'000;
  if (s < 60) return fmt::format("{}s", s);
  if (s < 3600) return fmt::format("{}m{:02}s", s / 60, s % 60);
  if (s < 86400) return fmt::format("{}h{:02}m", s / 3600, s / 60 % 60);
  return fmt::format("{}d{:02}h", s / 86400, s / 3600 % 24);
}

std::string amount_phrase(const shm::AmountName& name, int64_t count) {
  if (name.is_cost) return fmt::format("{:.4f}", name.in_units(count));
  return count < 0 ? std::to_string(count) : grouped(count);
}

}  // namespace agentgpu::ctl

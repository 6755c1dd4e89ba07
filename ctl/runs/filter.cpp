#include "ctl/runs/filter.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>

#include "ctl/runs/daemon_link.hpp"
#include "program/suggest.hpp"
#include "shm/duration.hpp"

namespace agentgpu::ctl::runs {
namespace {

constexpr std::array<std::string_view, 13> kEndings{
    "done",        "cancelled",      "failed",       "refused",           "cut_off",
    "looping",     "too_many_tools", "out_of_steps", "out_of_tool_calls", "out_of_tokens",
    "out_of_cost", "out_of_time",    "out_of_budget"};

// In UTC, unless it names a zone.
std::optional<int64_t> date_in_text(std::string text) {
  std::ranges::replace(text, ' ', 'T');
  for (const char* format : {"%F", "%FT%R", "%FT%T", "%FT%R%z", "%FT%T%z"}) {
    std::tm parts{};
    const char* const end = ::strptime(text.c_str(), format, &parts);
    if (end == nullptr || *end != '\0') continue;
    const int day = parts.tm_mday;
    const int64_t offset = parts.tm_gmtoff;
    const int64_t seconds = ::timegm(&parts) - offset;
    if (parts.tm_mday == day) return seconds * 1000;  // There is no 31 April.
  }
  return std::nullopt;
}

// At least 1, since 0 would select any run.
int64_t when(std::string_view flag, const std::string& text) {
  if (const std::optional<int64_t> date = date_in_text(text)) return std::max<int64_t>(*date, 1);
  const bool is_in_days = text.ends_with('d');
  try {
    const int64_t ms =
        shm::parse_duration_ns(is_in_days ? text.substr(0, text.size() - 1) + 'h' : text) / 1'000'000;
    return std::max<int64_t>(date_ms() - ms * (is_in_days ? 24 : 1), 1);
  } catch (const std::invalid_argument&) {
    throw UsageError(
        fmt::format("{}: write how long ago, such as 90min, 12h or 7d, or a date, such as "
                    "2026-01-31 or 2026-01-31T09:30:00Z; not {}",
                    flag, program::quote(text)));
  }
}

void go_on_after(const std::string& cursor, RunFilter& filter) {
  int64_t began_ms = 0;
  int64_t id = 0;
  const char* const end = cursor.data() + cursor.size();
  const char* const dash = std::from_chars(cursor.data(), end, began_ms).ptr;
  if (*dash != '-' || std::from_chars(dash + 1, end, id).ptr != end || began_ms <= 0 || id <= 0)
    throw UsageError(fmt::format("--after: {} is no cursor of this listing", program::quote(cursor)));
  if (filter.until_ms != 0 && filter.until_ms <= began_ms) return;
  filter.until_ms = began_ms;
  filter.until_id = id;
}

}  // namespace

RunFilter filter_for(const ListOptions& wanted) {
  RunFilter filter{.key = wanted.key.value_or(""),
                   .agent = wanted.agent.value_or(""),
                   .ending = wanted.ending.value_or(""),
                   .since_ms = wanted.since ? when("--since", *wanted.since) : 0,
                   .until_ms = wanted.until ? when("--until", *wanted.until) : 0,
                   .is_under_way = wanted.is_under_way || wanted.is_orphaned};
  if (wanted.ending && std::ranges::count(kEndings, filter.ending) == 0) {
    throw UsageError(
        fmt::format("--ending: {} is none of {}", program::quote(filter.ending), fmt::join(kEndings, ", ")));
  }
  for (const std::string& label : wanted.labels) {
    const size_t equals = label.find('=');
    if (equals == std::string::npos)
      throw UsageError(fmt::format("--label: write NAME=VALUE, not {}", program::quote(label)));
    filter.labels.emplace_back(label.substr(0, equals), label.substr(equals + 1));
  }
  if (wanted.after) go_on_after(*wanted.after, filter);
  return filter;
}

std::string cursor_after(const RunRow& row) { return fmt::format("{}-{}", row.began_ms, row.id); }

}  // namespace agentgpu::ctl::runs

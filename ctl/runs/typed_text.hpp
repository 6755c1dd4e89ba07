// Checks texts from the command line before they are stored. Each function throws `UsageError`.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "ctl/commands.hpp"
#include "ctl/runs/records.hpp"

namespace agentgpu::ctl::runs {

inline std::string checked_text(std::string_view flag, const std::string& text) {
  try {
    (void)Record(text).dump();
  } catch (const Record::exception&) {
    throw UsageError(fmt::format("{}: it is not UTF-8", flag));
  }
  return text;
}

inline std::string checked_name(std::string_view flag, const std::string& name) {
  constexpr ptrdiff_t kCharsMax = 200;
  if (std::ranges::count_if(name, [](char c) { return (c & 0xC0) != 0x80; }) > kCharsMax)
    throw UsageError(fmt::format("{}: a name has at most {} characters", flag, kCharsMax));
  return checked_text(flag, name);
}

}  // namespace agentgpu::ctl::runs

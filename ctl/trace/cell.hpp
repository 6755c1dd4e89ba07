// Text in a cell of CSV, which a spreadsheet must never take for a formula.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace agentgpu::ctl::trace {

// Apostrophes are passed over, so that a text that starts with them gets one more and comes back whole.
inline bool reads_as_formula(std::string_view text) {
  const size_t first = text.find_first_not_of("' \n");
  return first != std::string_view::npos &&
         std::string_view("=+-@").find(text[first]) != std::string_view::npos;
}

inline std::string to_cell(std::string_view text) {
  const std::string guard = reads_as_formula(text) ? "'" : "";
  const auto is_special = [](char c) { return c == ',' || c == ';' || c == '"' || c == '\n'; };
  if (!text.starts_with(' ') && !text.ends_with(' ') && std::ranges::none_of(text, is_special))
    return guard + std::string(text);
  std::string cell = '"' + guard;
  for (const char c : text) cell.append(c == '"' ? 2 : 1, c);
  return cell + '"';
}

// Takes a cell whose quotes are gone already.
inline std::string_view from_cell(std::string_view cell) {
  return cell.substr(cell.starts_with('\'') && reads_as_formula(cell) ? 1 : 0);
}

}  // namespace agentgpu::ctl::trace

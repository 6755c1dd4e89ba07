// Text in a cell of CSV, which a spreadsheet must never take for a formula.
#pragma once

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
  std::string cell = reads_as_formula(text) ? "'" : "";
  bool needs_quotes = text.starts_with(' ') || text.ends_with(' ');
  for (const char c : text) {
    needs_quotes |= c == ',' || c == ';' || c == '"' || c == '\n';
    cell.append(c == '"' ? 2 : 1, c);
  }
  return needs_quotes ? '"' + cell + '"' : cell;
}

// Takes a cell whose quotes are gone already.
inline std::string_view from_cell(std::string_view cell) {
  return cell.substr(cell.starts_with('\'') && reads_as_formula(cell) ? 1 : 0);
}

}  // namespace agentgpu::ctl::trace

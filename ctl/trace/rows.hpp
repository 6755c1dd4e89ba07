// Delimited text as rows of cells, through libcsv.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace agentgpu::ctl::trace {

using Cells = std::vector<std::string>;

struct BadRow {
  size_t line;
  std::string_view cause;
  bool is_too_wide = false;
};

// Removes the first line from `text` and returns it with its end, which is LF, CRLF or CR.
std::string_view take_line(std::string_view& text);

// Calls `on_row` with each row and the line where it starts, counted from 0. Stops at a bad row.
// `more`, if there is one, gives the text that follows, until that is empty.
std::optional<BadRow> for_each_row(std::string_view text, const std::function<std::string_view()>& more,
                                   char delimiter, const std::function<void(const Cells&, size_t)>& on_row);

}  // namespace agentgpu::ctl::trace

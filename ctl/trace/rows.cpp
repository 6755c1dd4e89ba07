#include "ctl/trace/rows.hpp"

#include <csv.h>

#include <algorithm>
#include <memory>

#include "ctl/trace/limits.hpp"

namespace agentgpu::ctl::trace {
namespace {

constexpr size_t kCellsMax = 16'384;  // As in a spreadsheet.
constexpr std::string_view kTooWide = "more cells in a row than the limit of 16,384";
constexpr std::string_view kBadQuote = "a quote is misplaced or never closed";
constexpr std::string_view kTooLong = "the row is longer than the limit of 64 MiB; is a quote never closed?";
static_assert(kRecordBytesMax == size_t{64} << 20);

bool ends_line(char c) { return c == '\n' || c == '\r'; }

// The callbacks only collect, so that a caller's exception never has to pass through C.
struct Row {
  Cells cells;
  bool complete = false;
};

void on_cell(void* text, size_t bytes, void* row) {
  Cells& cells = static_cast<Row*>(row)->cells;
  if (cells.size() <= kCellsMax) cells.emplace_back(std::string_view(static_cast<const char*>(text), bytes));
}

void on_end(int /*terminator*/, void* row) { static_cast<Row*>(row)->complete = true; }

}  // namespace

std::string_view take_line(std::string_view& text) {
  const size_t end = std::ranges::find_if(text, ends_line) - text.begin();
  const std::string_view line = text.substr(0, end + (text.substr(end).starts_with("\r\n") ? 2 : 1));
  text.remove_prefix(line.size());
  return line;
}

std::optional<BadRow> for_each_row(std::string_view text, const std::function<std::string_view()>& more,
                                   char delimiter, const std::function<void(const Cells&, size_t)>& on_row) {
  csv_parser parser{};
  csv_init(&parser, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL);
  const std::unique_ptr<csv_parser, decltype(&csv_free)> owner(&parser, csv_free);
  csv_set_delim(&parser, delimiter);
  // By default a tab is padding, even where it is the delimiter.
  if (delimiter == '\t') csv_set_space_func(&parser, [](unsigned char c) { return c == ' ' ? 1 : 0; });
  // The buffer grows by this much at a time, which is quadratic for an unclosed quote in a large file.
  csv_set_blk_size(&parser, size_t{1} << 20);

  Row row;
  size_t row_line = 0;
  size_t next_line = 0;
  size_t row_bytes = 0;
  for (char last = '\0'; !text.empty() || (more && !(text = more()).empty());) {
    // Only a part of the line, where the text ends before it does.
    const std::string_view line = take_line(text);
    if (ends_line(line.back()) && (last != '\r' || line != "\n")) ++next_line;
    last = line.back();
    row_bytes += line.size();
    if (row_bytes > kRecordBytesMax) return BadRow{row_line, kTooLong};
    if (csv_parse(&parser, line.data(), line.size(), on_cell, on_end, &row) != line.size())
      return BadRow{row_line, kBadQuote};
    if (row.cells.size() > kCellsMax) return BadRow{row_line, kTooWide, true};
    if (!row.complete) continue;
    on_row(row.cells, row_line);
    row.cells.clear();
    row.complete = false;
    row_line = next_line;
    row_bytes = 0;
  }
  if (csv_fini(&parser, on_cell, on_end, &row) != 0) return BadRow{row_line, kBadQuote};
  if (row.cells.size() > kCellsMax) return BadRow{row_line, kTooWide, true};
  if (row.complete) on_row(row.cells, row_line);
  return std::nullopt;
}

}  // namespace agentgpu::ctl::trace

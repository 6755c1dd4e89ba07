#include "ctl/output/styled_table.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "ctl/output/printable.hpp"

namespace agentgpu::ctl {
namespace {

constexpr size_t kGap = 2;
constexpr size_t kNameWidthMin = 8;
// The first column takes spare room up to here. Wider rows are hard to follow.
constexpr size_t kStretchWidthMax = 100;

struct Slot {
  size_t column;
  Grid::Kind kind;
  size_t width;
};

std::vector<Slot> natural_slots(const Grid& grid, std::span<const Lines> rows, size_t table_width) {
  std::vector<Slot> slots;
  for (size_t at = 0; at < grid.columns.size(); ++at) {
    const Grid::Column& column = grid.columns[at];
    if (column.shown_from > table_width) continue;
    size_t width = std::max(column.width_min, column.title.size());
    for (const Lines& row : rows) width = std::max(width, row[at].width());
    slots.push_back({at, column.kind, width});
  }
  return slots;
}

void fit_slots(std::vector<Slot>& slots, size_t width) {
  size_t used = kGap * (slots.size() - 1);
  for (const Slot& slot : slots) used += slot.width;
  const size_t stretched = std::min(width, kStretchWidthMax);
  if (used < stretched) slots.front().width += stretched - used;
  const auto name_width = [](const Slot& slot) { return slot.kind == Grid::kName ? slot.width : 0; };
  for (; used > width; --used) {
    Slot& widest = *std::ranges::max_element(slots, {}, name_width);
    if (name_width(widest) <= kNameWidthMin) break;
    --widest.width;
  }
}

Line join_cells(const Lines& cells, const std::vector<Slot>& slots, Style filler) {
  Line line;
  size_t start = 0;
  for (const Slot& slot : slots) {
    Line cell = cells[slot.column];
    cell.clip(slot.width);
    line.pad(slot.kind == Grid::kName ? start : start + slot.width - cell.width(), filler).append(cell);
    start += slot.width + kGap;
  }
  return line;
}

}  // namespace

Line& Line::add(std::string_view text, Style style) {
  spans_.push_back({printable(text, Escape::kAllInvisible), style});
  width_ += width_of(spans_.back().text);
  return *this;
}

Line& Line::append(const Line& other) {
  spans_.insert(spans_.end(), other.spans_.begin(), other.spans_.end());
  width_ += other.width_;
  return *this;
}

Line& Line::pad(size_t width, Style style) {
  if (width_ < width) spans_.push_back({std::string(width - width_, ' '), style});
  width_ = std::max(width_, width);
  return *this;
}

Line& Line::clip(size_t width) {
  if (width_ <= width) return *this;
  Line kept;
  for (const Span& span : spans_) {
    if (width == 0) break;
    const std::string_view head = head_of(span.text, width - 1 - kept.width_);
    kept.add(head, span.style);
    if (head.size() == span.text.size()) continue;
    if (span.text.find_first_not_of(' ') != std::string::npos) kept.add("~", span.style);
    break;
  }
  return *this = kept;
}

std::string Line::text() const {
  std::string text;
  for (const Span& span : spans_) text += span.text;
  return text.erase(text.find_last_not_of(' ') + 1);
}

void print_lines(std::span<const Line> lines) {
  for (const Line& line : lines) fmt::print("{}\n", line.text());
}

Lines Grid::lines(size_t rows_max, std::optional<size_t> width) const {
  const auto shown = std::span(rows).first(std::min(rows.size(), rows_max));
  std::vector<Slot> slots = natural_slots(*this, shown, width.value_or(SIZE_MAX));
  if (width) fit_slots(slots, *width);
  Lines titles;
  for (const Column& column : columns) titles.emplace_back(column.title, Style::kHeading);
  Lines lines{join_cells(titles, slots, Style::kHeading).pad(width.value_or(0), Style::kHeading)};
  for (const Lines& row : shown) lines.push_back(join_cells(row, slots, Style::kPlain));
  for (Line& line : lines) line.clip(width.value_or(SIZE_MAX));
  return lines;
}

}  // namespace agentgpu::ctl

// The table that `agentgpuctl trace` prints, also as people and spreadsheets save it.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <stdexcept>

#include "ctl/trace/cell.hpp"
#include "ctl/trace/formats.hpp"
#include "ctl/trace/limits.hpp"
#include "ctl/trace/rows.hpp"
#include "ctl/trace/scalars.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::trace {
namespace {

enum Column : uint8_t { kSession, kTime, kRoute, kInputTokens, kOutputTokens, kToolCalls, kColumnCount };
constexpr std::array<std::string_view, kColumnCount> kColumnNames{
    "session", "time_s", "route", "input_tokens", "output_tokens", "tool_calls"};
constexpr std::array kRequired{kSession, kTime, kRoute};

constexpr size_t kHeaderLineMax = 50;  // Titles and notes may come before the header.

// "Input Tokens" and "inputTokens" both name input_tokens.
std::string folded(std::string_view name) {
  std::string letters;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

struct Header {
  Header() = default;
  Header(Cells row, char row_delimiter, size_t row_line)
      : cells(std::move(row)), delimiter(row_delimiter), line(row_line) {
    for (size_t place = 0; place < cells.size(); ++place) {
      const std::string name = folded(cells[place]);
      for (size_t column = 0; column < kColumnCount; ++column) {
        if (name == folded(kColumnNames[column])) places[column].push_back(place);
      }
    }
  }

  [[nodiscard]] std::vector<std::string_view> missing() const {
    std::vector<std::string_view> names;
    for (const Column column : kRequired) {
      if (places[column].empty()) names.push_back(kColumnNames[column]);
    }
    return names;
  }

  Cells cells;
  char delimiter = ',';
  size_t line = 1;
  std::array<std::vector<size_t>, kColumnCount> places;
};

// Takes the header and all before it from `text`. If no line is one, gives the one that comes closest.
Header take_header(std::string_view& text) {
  Header best;
  for (size_t number = 1; number <= kHeaderLineMax && !best.missing().empty(); ++number) {
    const std::string_view line = take_line(text);
    for (const char delimiter : {',', ';', '\t', '|'}) {
      for_each_row(line, {}, delimiter, [&](const Cells& cells, size_t) {
        Header header(cells, delimiter, number);
        if (header.missing().size() < best.missing().size()) best = std::move(header);
      });
    }
  }
  return best;
}

class Reader {
 public:
  Reader(Input& input, uint32_t file, Collection& collection)
      : input_(input), file_(file), collection_(collection) {}

  void read() {
    std::string_view text = input_.chunk();
    header_ = take_header(text);
    line_ = header_.line;
    check_header();

    const auto more = [this] { return input_.advance(); };
    const auto bad_row = for_each_row(text, more, header_.delimiter, [this](const Cells& cells, size_t line) {
      line_ = header_.line + 1 + line;
      try {
        add(cells);
      } catch (const BadRecord& error) {
        fail(error.what());
      }
    });
    if (bad_row) {
      line_ = header_.line + 1 + bad_row->line;
      fail(bad_row->cause);
    }
    if (!has_rows_) fail("no rows follow the header");
  }

 private:
  template <typename Error = std::runtime_error>
  [[noreturn]] void fail(std::string_view cause) const {
    throw Error(fmt::format("{}:{}: {}", input_.name(), line_, cause));
  }

  void check_header() const {
    if (const auto missing = header_.missing(); !missing.empty()) {
      const std::string cause = fmt::format(
          "the header lacks '{}'; a trace is JSON, or CSV with the columns session, time_s and route",
          missing.front());
      missing.size() == 1 ? fail(cause) : fail<Foreign>(cause);
    }
    for (size_t column = 0; column < kColumnCount; ++column) {
      if (header_.places[column].size() > 1)
        fail(fmt::format("two columns are named '{}'", kColumnNames[column]));
    }
  }

  void add(const Cells& cells) {
    const auto is_empty = [](const std::string& text) { return text.empty(); };
    // Files that were joined repeat the header.
    if (std::ranges::all_of(cells, is_empty) || cells == header_.cells) return;
    if (cells.size() != header_.cells.size()) {
      fail(fmt::format("the header has {} cells and this row {}", header_.cells.size(), cells.size()));
    }
    for (const Column column : kRequired) {
      if (cell(cells, column).empty()) fail(fmt::format("'{}' is empty", kColumnNames[column]));
    }
    collection_.add_row(file_, from_cell(cell(cells, kSession)),
                        {.time_ns = time_ns(cell(cells, kTime)),
                         .route = std::string(from_cell(cell(cells, kRoute))),
                         .input_tokens = count(cells, kInputTokens),
                         .output_tokens = count(cells, kOutputTokens),
                         .tool_calls = count(cells, kToolCalls),
                         .line = line_});
    input_.count_record();
    has_rows_ = true;
  }

  [[nodiscard]] std::string_view cell(const Cells& cells, Column column) const {
    if (header_.places[column].empty()) return {};
    return cells[header_.places[column].front()];
  }

  [[nodiscard]] int64_t time_ns(std::string_view text) const {
    std::string number(text);
    // Spreadsheets part cells with semicolons where the comma is the decimal mark.
    if (header_.delimiter == ';') std::ranges::replace(number, ',', '.');
    const auto seconds = number_in<long double>(number);
    if (!seconds || std::isnan(*seconds) || std::abs(*seconds) > kSecondsMax) {
      fail(fmt::format("'time_s' is {}; write seconds like 1234.5, at most 9e9", program::quote(text)));
    }
    return std::llrint(*seconds * 1e9L);
  }

  [[nodiscard]] std::optional<uint32_t> count(const Cells& cells, Column column) const {
    std::string_view text = cell(cells, column);
    const std::string word = folded(text);
    if (text.empty() || word == "na" || word == "nan" || word == "null") return std::nullopt;
    // A data frame writes a column with gaps as floats.
    if (text.ends_with(".0")) text.remove_suffix(2);
    const auto number = number_in<uint32_t>(text);
    if (!number || *number > kCountMax) {
      fail(fmt::format("'{}' is {}; write a count up to 4e9 in plain digits, or nothing",
                       kColumnNames[column], program::quote(cell(cells, column))));
    }
    return number;
  }

  Input& input_;
  uint32_t file_;
  Collection& collection_;
  Header header_;
  size_t line_ = 1;
  bool has_rows_ = false;
};

}  // namespace

void read_csv(Input& input, uint32_t file, Collection& collection) { Reader(input, file, collection).read(); }

}  // namespace agentgpu::ctl::trace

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

// Spreadsheets save numbers as they show them. This drops the marks between groups of three digits, and makes
// `decimal_mark` a point. Any other mark stays, and so spoils the number.
std::string plain_number(std::string_view text, char decimal_mark) {
  const auto is_digit = [&](size_t at) { return at < text.size() && text[at] >= '0' && text[at] <= '9'; };
  const std::array<std::string_view, 5> marks{decimal_mark == '.' ? "," : ".", " ", "'", "\u00a0", "\u202f"};
  std::string number;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool may_group =
        !is_digit(at) && at > 0 && is_digit(at - 1) && number.find('.') == std::string::npos;
    const auto mark =
        may_group ? std::ranges::find_if(marks, [&](auto m) { return text.substr(at).starts_with(m); })
                  : marks.end();
    const size_t group = mark != marks.end() ? at + mark->size() : text.size();
    if (is_digit(group) && is_digit(group + 1) && is_digit(group + 2) && !is_digit(group + 3)) at = group;
    number += text[at] == decimal_mark ? '.' : text[at];
  }
  return number;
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

struct HeaderSearch {
  Header best;
  std::optional<BadRow> unread;  // A line that would be the header, or is too wide to say.
  bool is_table = false;         // That line has the names of our columns.
  bool is_cut = false;           // The last line has no end.
};

bool names_columns(std::string_view line) {
  const std::string letters = folded(line);
  return std::ranges::all_of(kRequired, [&](Column column) {
    return letters.find(folded(kColumnNames[column])) != std::string::npos;
  });
}

// Takes the header and all before it from `text`. If no line is one, gives the one that comes closest.
HeaderSearch take_header(std::string_view& text) {
  HeaderSearch search;
  Header& best = search.best;
  for (size_t number = 1; number <= kHeaderLineMax && !best.missing().empty() && !text.empty(); ++number) {
    const std::string_view line = take_line(text);
    search.is_cut = !line.ends_with('\n') && !line.ends_with('\r');
    for (const char delimiter : {',', ';', '\t', '|'}) {
      const auto bad = for_each_row(line, {}, delimiter, [&](const Cells& cells, size_t) {
        Header header(cells, delimiter, number);
        if (header.missing().size() < best.missing().size()) best = std::move(header);
      });
      // Quotes look misplaced to every delimiter but the right one.
      if (bad && (bad->is_too_wide || (!search.unread && names_columns(line)))) {
        if (!search.unread || !search.unread->is_too_wide)
          search.unread = {number, bad->cause, bad->is_too_wide};
        search.is_table |= names_columns(line);
      }
    }
  }
  return search;
}

class Reader {
 public:
  Reader(Input& input, uint32_t file, Collection& collection)
      : input_(input), file_(file), collection_(collection) {}

  void read() {
    std::string_view text = input_.chunk();
    if (text.empty()) fail<NotATrace>("the file is empty");
    HeaderSearch search = take_header(text);
    header_ = std::move(search.best);
    check_search(search);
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

  // What kept a header from being read is the cause, and not that it seems to lack columns.
  void check_search(const HeaderSearch& search) {
    const bool has_found_nothing = header_.missing().size() == kRequired.size();
    const bool is_too_wide = search.unread && search.unread->is_too_wide && !header_.missing().empty();
    if (!is_too_wide && search.is_cut && !input_.advance().empty()) {
      constexpr std::string_view kCause = "no header ends within the limit of the file's first MiB";
      has_found_nothing && !search.is_table ? fail<NotATrace>(kCause) : fail(kCause);
    }
    if (search.unread && (is_too_wide || has_found_nothing)) {
      line_ = search.unread->line;
      // Text of other kinds may have those words, and quotes too.
      is_too_wide&& search.is_table ? fail(search.unread->cause) : fail<NotATrace>(search.unread->cause);
    }
  }

  void check_header() const {
    if (const auto missing = header_.missing(); !missing.empty()) {
      const std::string cause = fmt::format(
          "the header lacks '{}'; a trace is JSON, or CSV with the columns session, time_s and route",
          missing.front());
      missing.size() == 1 ? fail(cause) : fail<NotATrace>(cause);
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

  // The last mark in a time, but for a lone comma before three digits: 1,234 may be either.
  [[nodiscard]] char decimal_mark(std::string_view text) const {
    const size_t last = text.find_last_of(".,");
    if (last == std::string_view::npos || text[last] == '.') return '.';
    // Spreadsheets part cells with semicolons where the comma is the decimal mark.
    if (header_.delimiter != ';' && text.size() - last == 4 && text.find_first_of(".,") == last) {
      fail(fmt::format(
          "'time_s' is {}, where the comma may be a decimal mark or part thousands; write it as 1234.5",
          program::quote(text)));
    }
    return ',';
  }

  [[nodiscard]] int64_t time_ns(std::string_view text) const {
    const auto seconds = number_in<long double>(plain_number(text, decimal_mark(text)));
    if (!seconds || std::isnan(*seconds) || std::abs(*seconds) > kSecondsMax) {
      fail(fmt::format("'time_s' is {}; write seconds like 1234.5, at most 9e9", program::quote(text)));
    }
    return std::llrint(*seconds * 1e9L);
  }

  [[nodiscard]] std::optional<uint32_t> count(const Cells& cells, Column column) const {
    std::string_view text = cell(cells, column);
    // A data frame writes a column with gaps as floats.
    for (const std::string_view zeros : {".0", ",0", ".00", ",00"}) {
      if (text.ends_with(zeros)) text.remove_suffix(zeros.size());
    }
    auto number = number_in<uint32_t>(text);
    if (!number) {
      const std::string word = folded(text);
      if (cell(cells, column).empty() || word == "na" || word == "nan" || word == "null") return std::nullopt;
      number = number_in<uint32_t>(plain_number(text, header_.delimiter == ';' ? ',' : '.'));
    }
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

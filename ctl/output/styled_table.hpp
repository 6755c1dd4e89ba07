// Styled lines and tables, for a terminal or a pipe. Whatever goes into a `Line` comes out as text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace agentgpu::ctl {

enum class Style : uint8_t { kPlain, kFaint, kLabel, kFigure, kGood, kWarning, kBad, kHeading, kAlarm };

class Line {
 public:
  struct Span {
    std::string text;
    Style style;
  };

  Line() = default;
  // NOLINTBEGIN(google-explicit-constructor): so that a row can be a list of texts.
  Line(const std::string& text, Style style = Style::kPlain) { add(text, style); }
  Line(const char* text, Style style = Style::kPlain) { add(text, style); }
  // NOLINTEND(google-explicit-constructor)

  Line& add(std::string_view text, Style style = Style::kPlain);
  Line& append(const Line& other);
  // Fills with spaces, up to that width.
  Line& pad(size_t width, Style style = Style::kPlain);
  // Cuts to that width, and marks the cut.
  Line& clip(size_t width);

  [[nodiscard]] size_t width() const { return width_; }
  [[nodiscard]] const std::vector<Span>& spans() const { return spans_; }
  // Without spaces at its end.
  [[nodiscard]] std::string text() const;

 private:
  std::vector<Span> spans_;
  size_t width_ = 0;
};

using Lines = std::vector<Line>;

void print_lines(std::span<const Line> lines);

struct Grid {
  enum Kind : uint8_t { kName, kNumber };  // To the left, and cut if need be; or to the right.
  struct Column {
    std::string title;
    Kind kind;
    size_t width_min = 0;   // Keeps a live table from twitching.
    size_t shown_from = 0;  // A narrower table goes without it.
  };

  // The heading and the first rows. Without a width, nothing is cut or left out.
  [[nodiscard]] Lines lines(size_t rows_max = SIZE_MAX, std::optional<size_t> width = {}) const;

  std::vector<Column> columns;
  std::vector<Lines> rows = {};
};

}  // namespace agentgpu::ctl

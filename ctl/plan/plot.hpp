// F, P* and U against one quantity on a logarithmic axis, as SVG. The page's style sheet colours it.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "ctl/plan/findings.hpp"

namespace agentgpu::ctl::plan {

class Plot {
 public:
  struct Point {
    double x;  // At least 1.
    Shares shares;
  };
  using Label = std::string (*)(double x);

  // There are at least two points, in order of x.
  Plot(std::vector<Point> points, Label label, double width)
      : points_(std::move(points)), label_(label), width_(width) {}

  // `mark` is the x that the user asked for.
  [[nodiscard]] std::string svg(std::string_view title, double mark) const {
    return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">{}{}{}{}{}{}{}</svg>)", width_,
                       kHeight, title, y_axis(), x_axis(), marker(mark), line("upper", &Shares::upper),
                       line("fixed", &Shares::fixed), line("exact", &Shares::exact), dots());
  }

 private:
  static constexpr double kHeight = 250;
  static constexpr double kLeft = 44;
  static constexpr double kRight = 22;
  static constexpr double kTop = 22;
  static constexpr double kBottom = kHeight - 26;

  [[nodiscard]] bool holds(double x) const { return x >= points_.front().x && x <= points_.back().x; }

  [[nodiscard]] double x_of(double x) const {
    const double first = points_.front().x;
    return kLeft + (width_ - kLeft - kRight) * std::log(x / first) / std::log(points_.back().x / first);
  }

  static double y_of(double share) { return kBottom - share * (kBottom - kTop); }

  [[nodiscard]] std::string y_axis() const {
    std::string svg;
    for (int percent = 0; percent <= 100; percent += 25) {
      svg += fmt::format(
          R"(<path class="grid" d="M{0} {1}H{2}"/><text x="{3}" y="{1}" dy="4" class="y">{4}%</text>)", kLeft,
          y_of(percent / 100.0), width_ - kRight, kLeft - 8, percent);
    }
    return svg;
  }

  [[nodiscard]] std::string x_axis() const {
    const bool has_room = x_of(2) - x_of(1) >= 42;  // For labels between the powers of ten.
    std::string svg;
    for (uint64_t power = 1; static_cast<double>(power) <= points_.back().x; power *= 10) {
      for (const uint64_t digit : {1, 2, 5}) {
        const auto x = static_cast<double>(digit * power);
        if (!holds(x)) continue;
        svg += fmt::format(R"(<path class="grid" d="M{:.1f} {}V{}"/>)", x_of(x), digit == 1 ? kTop : kBottom,
                           kBottom + 5);
        if (digit == 1 || has_room) {
          svg += fmt::format(R"(<text x="{:.1f}" y="{}">{}</text>)", x_of(x), kBottom + 19, label_(x));
        }
      }
    }
    return svg;
  }

  [[nodiscard]] std::string marker(double x) const {
    if (!holds(x)) return "";
    return fmt::format(
        R"(<path class="mark" d="M{0:.1f} {1}V{2}"/><text x="{0:.1f}" y="{3}" class="mark">{4}</text>)",
        x_of(x), kTop - 5, kBottom, kTop - 9, label_(x));
  }

  [[nodiscard]] std::string line(std::string_view name, double Shares::*share) const {
    std::string pairs;
    for (const Point& point : points_)
      pairs += fmt::format("{:.1f},{:.1f} ", x_of(point.x), y_of(point.shares.*share));
    return fmt::format(R"(<polyline class="{}" points="{}"/>)", name, pairs);
  }

  // Each shows its figures under the pointer.
  [[nodiscard]] std::string dots() const {
    std::string svg;
    for (const auto& [x, shares] : points_) {
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2">)"
                         R"(<title>{}: F {:.1f}%, P* {:.1f}%, U {:.1f}%</title></circle>)",
                         x_of(x), y_of(shares.exact), label_(x), 100 * shares.fixed, 100 * shares.exact,
                         100 * shares.upper);
    }
    return svg;
  }

  std::vector<Point> points_;
  Label label_;
  double width_;
};

}  // namespace agentgpu::ctl::plan

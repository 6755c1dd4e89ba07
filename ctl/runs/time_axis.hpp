// Places dates on a timeline. Long stretches in which no call runs are drawn shorter, or a night's wait for
// an approval would leave no room for anything else.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ctl/runs/transcript.hpp"

namespace agentgpu::ctl::runs {

class TimeAxis {
 public:
  struct Stretch {
    int64_t from_ms, to_ms;
  };

  // They must have some span.
  explicit TimeAxis(std::span<const NestedStep> steps);

  // From 0 to 100.
  [[nodiscard]] double percent(int64_t ms) const;
  [[nodiscard]] int64_t date_at(double percent) const;
  [[nodiscard]] const std::vector<Stretch>& shortened() const { return shortened_; }

 private:
  struct Point {
    double ms, place;
  };
  [[nodiscard]] double interpolate(double value, double Point::*from, double Point::*to) const;

  std::vector<Point> points_;
  std::vector<Stretch> shortened_;
};

// The time that the spans of these kinds cover, with what ran side by side counted once. A sub-agent counts
// in place of the tool call that waits for it.
std::vector<TimeAxis::Stretch> covered(std::span<const NestedStep> steps,
                                       std::initializer_list<Span::Kind> kinds);
int64_t length_of(std::span<const TimeAxis::Stretch> stretches);

}  // namespace agentgpu::ctl::runs

#include "ctl/runs/time_axis.hpp"

#include <algorithm>
#include <cmath>

namespace agentgpu::ctl::runs {

std::vector<TimeAxis::Stretch> covered(std::span<const NestedStep> steps,
                                       std::initializer_list<Span::Kind> kinds) {
  std::vector<TimeAxis::Stretch> all;
  for (const NestedStep& nested : steps) {
    for (const Span& span : nested.step->spans) {
      const bool is_delegated = span.kind == Span::kTool && nested.step->sub_agent;
      if (!is_delegated && std::ranges::count(kinds, span.kind) > 0)
        all.push_back({span.from_ms, span.to_ms});
    }
  }
  std::ranges::sort(all, {}, &TimeAxis::Stretch::from_ms);
  std::vector<TimeAxis::Stretch> merged;
  for (const TimeAxis::Stretch& one : all) {
    if (merged.empty() || one.from_ms > merged.back().to_ms) merged.push_back(one);
    merged.back().to_ms = std::max(merged.back().to_ms, one.to_ms);
  }
  return merged;
}

int64_t length_of(std::span<const TimeAxis::Stretch> stretches) {
  int64_t length = 0;
  for (const TimeAxis::Stretch& one : stretches) length += one.to_ms - one.from_ms;
  return length;
}

TimeAxis::TimeAxis(std::span<const NestedStep> steps) {
  Stretch whole{INT64_MAX, 0};
  for (const NestedStep& nested : steps) {
    for (const Span& span : nested.step->spans)
      whole = {std::min(whole.from_ms, span.from_ms), std::max(whole.to_ms, span.to_ms)};
  }
  std::vector<Stretch> busy = covered(steps, {Span::kModel, Span::kTool, Span::kFailed, Span::kStopped});
  // A pause that is as long as all calls together gets the room of a quarter of them.
  const int64_t long_pause_ms = std::max<int64_t>(length_of(busy), 20);
  busy.push_back({whole.to_ms, whole.to_ms + 1});
  points_.push_back({static_cast<double>(whole.from_ms), 0});
  for (const Stretch& one : busy) {
    const Point last = points_.back();
    const int64_t pause_ms = one.from_ms - std::llround(last.ms);
    const bool is_long = pause_ms > long_pause_ms;
    if (is_long) shortened_.push_back({one.from_ms - pause_ms, one.from_ms});
    const double place = last.place + static_cast<double>(is_long ? long_pause_ms / 4 : pause_ms);
    points_.push_back({static_cast<double>(one.from_ms), place});
    points_.push_back({static_cast<double>(one.to_ms), place + static_cast<double>(one.to_ms - one.from_ms)});
  }
  const double width = points_.back().place;
  for (Point& point : points_) point.place *= 100 / width;
}

double TimeAxis::percent(int64_t ms) const {
  return interpolate(static_cast<double>(ms), &Point::ms, &Point::place);
}

int64_t TimeAxis::date_at(double percent) const {
  return std::llround(interpolate(percent, &Point::place, &Point::ms));
}

double TimeAxis::interpolate(double value, double Point::*from, double Point::*to) const {
  const auto after = std::ranges::upper_bound(points_, value, {}, from);
  if (after == points_.begin()) return points_.front().*to;
  if (after == points_.end()) return points_.back().*to;
  const Point& low = after[-1];
  const Point& high = *after;
  return std::lerp(low.*to, high.*to, (value - low.*from) / (high.*from - low.*from));
}

}  // namespace agentgpu::ctl::runs

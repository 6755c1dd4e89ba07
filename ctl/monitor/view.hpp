// The picture that `top` shows.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "ctl/monitor/sample.hpp"
#include "ctl/output/styled_table.hpp"

namespace agentgpu::ctl::monitor {

struct Window {
  size_t width;
  size_t height;
  bool has_unicode;
};

// Of the latest samples, the newest last.
struct Trends {
  std::deque<double> step_rate;
  std::deque<double> p99_ns;
};

Lines live_view(const Sample& sample, const Trends& trends, const Window& window);

// Every row, and nothing cut.
Lines plain_view(const Sample& sample);

// While there is no sample.
Lines notice_view(const std::string& headline, const std::string& detail, const Window& window);

}  // namespace agentgpu::ctl::monitor

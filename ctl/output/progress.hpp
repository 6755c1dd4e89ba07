// A line on standard error that shows how far a long run is. A short run, or one whose standard error is
// no terminal, prints nothing.
#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>

namespace agentgpu::ctl {

class Progress {
 public:
  // The label is the program's own text, and fits on a line.
  Progress(std::string label, uint64_t total) : label_(std::move(label)), total_(total) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (is_shown_) std::fputs(kClearLine, stderr);
  }

  // Reads the clock, so call it once in many steps of a tight loop.
  void update(uint64_t done) {
    if (!is_terminal_ || Clock::now() < next_) return;
    const double share = total_ == 0 ? 1 : static_cast<double>(done) / static_cast<double>(total_);
    fmt::print(stderr, "{}{} {:.0f}%", kClearLine, label_, 100 * std::min(share, 1.0));
    is_shown_ = true;
    next_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kDelay{500};
  static constexpr std::chrono::milliseconds kInterval{100};
  static constexpr const char* kClearLine = "\r\x1b[K";

  std::string label_;
  uint64_t total_;
  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  bool is_shown_ = false;
  Clock::time_point next_ = Clock::now() + kDelay;
};

}  // namespace agentgpu::ctl

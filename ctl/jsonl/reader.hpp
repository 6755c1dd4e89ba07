// Splits standard input into lines, in bounded memory.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace agentgpu::ctl {

// An open that overrides every var, each with the longest name and value, takes about 9 KB.
inline constexpr size_t kLineBytesMax = 1 << 16;

class LineReader {
 public:
  // `before_read` is called whenever the reader may be about to block.
  explicit LineReader(std::function<void()> before_read) : before_read_(std::move(before_read)) {}

  // Valid until the next call. Of a line over the limit it keeps just enough to be over the limit.
  std::optional<std::string_view> next();

 private:
  bool fill();

  std::function<void()> before_read_;
  std::string chunk_ = std::string(kLineBytesMax, '\0');
  std::string_view unread_;
  std::string line_;
  bool ended_ = false;
};

}  // namespace agentgpu::ctl

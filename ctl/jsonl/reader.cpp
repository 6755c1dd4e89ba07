#include "ctl/jsonl/reader.hpp"

#include <unistd.h>

#include <algorithm>

#include "shm/descriptor.hpp"

namespace agentgpu::ctl {

std::optional<std::string_view> LineReader::next() {
  line_.clear();
  while (!unread_.empty() || fill()) {
    const size_t end = unread_.find('\n');
    line_ += unread_.substr(0, std::min(end, kLineBytesMax + 1 - line_.size()));
    if (end != std::string_view::npos) {
      unread_.remove_prefix(end + 1);
      return line_;
    }
    unread_ = {};
  }
  if (line_.empty()) return std::nullopt;
  return line_;
}

bool LineReader::fill() {
  if (ended_) return false;  // A terminal would wait for a second end.
  before_read_();
  const ssize_t bytes = shm::checked(read(STDIN_FILENO, chunk_.data(), chunk_.size()), "standard input");
  unread_ = {chunk_.data(), static_cast<size_t>(bytes)};
  ended_ = bytes == 0;
  return !ended_;
}

}  // namespace agentgpu::ctl

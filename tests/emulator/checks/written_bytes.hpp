// Which bytes of a region have been given a value.
#pragma once

#include <cstdint>
#include <vector>

namespace agentgpu::emulator {

class WrittenBytes {
 public:
  // Of the positions [begin, end).
  WrittenBytes(uint64_t begin, uint64_t end) : begin_(begin), end_(end) {}

  [[nodiscard]] bool is_empty() const { return !is_whole_ && chunks_.empty(); }

  void clear() {
    is_whole_ = false;
    chunks_.clear();
  }

  void add_range(uint64_t position, uint64_t count) {
    is_whole_ |= position == begin_ && position + count == end_;
    for (; count > 0 && !is_whole_; --count) add(position++, 1);
  }

  // These two are for an aligned access, with a bit for each of its bytes.
  void add(uint64_t position, uint32_t bytes) {
    if (is_whole_) return;
    chunks_.resize(end_ / kChunk + 1);
    chunks_[position / kChunk] |= static_cast<uint16_t>(bytes << position % kChunk);
  }
  [[nodiscard]] bool covers(uint64_t position, uint32_t bytes) const {
    return is_whole_ ||
           (!chunks_.empty() && (bytes & ~(chunks_[position / kChunk] >> position % kChunk)) == 0);
  }

 private:
  static constexpr uint64_t kChunk = 16;

  uint64_t begin_;
  uint64_t end_;
  bool is_whole_ = false;
  std::vector<uint16_t> chunks_;
};

}  // namespace agentgpu::emulator

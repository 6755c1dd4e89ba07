// Numbers for texts, in little memory: a file may name millions of sessions.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ctl/trace/scalars.hpp"

namespace agentgpu::ctl::trace {

// Numbers each text in the order of its first appearance.
class Names {
 public:
  uint32_t number(std::string_view text);

  std::string_view operator[](uint32_t number) const {
    return {&text_[offsets_[number]], offsets_[number + 1] - offsets_[number]};
  }
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(offsets_.size() - 1); }

  // Frees the index. The next `number` builds it again.
  void shrink() { slots_ = std::vector<uint32_t>(); }

 private:
  static constexpr uint32_t kFree = UINT32_MAX;

  uint32_t& slot_of(std::string_view text);
  void grow();

  std::string text_;
  std::vector<uint32_t> offsets_{0};
  std::vector<uint32_t> slots_;  // Open addressing.
};

// A name as it is printed: with no control characters, and within the limit or else `BadRecord`.
std::string checked_name(std::string_view name);

// A trace id is kept as its 16 bytes, so it is one session however each file spells it.
class Sessions {
 public:
  uint32_t number(std::string_view name);
  uint32_t number(const TraceId& id);
  uint32_t number(Value trace_id);

  [[nodiscard]] std::string name(uint32_t session) const;

  // In the byte order of their names.
  std::vector<uint32_t> sorted();

 private:
  using Letters = std::array<char, 32>;

  // An id is written out in `letters`.
  std::string_view spell(uint32_t session, Letters& letters) const;
  [[nodiscard]] bool is_hex(uint32_t session) const;
  [[nodiscard]] bool precedes(uint32_t one, uint32_t other) const;
  uint32_t add(std::string_view key, bool is_base64);

  Names keys_;                   // An id's bytes after a zero, or else the name, which has no zeros.
  std::vector<bool> is_base64_;  // No file had it in hex.
};

}  // namespace agentgpu::ctl::trace

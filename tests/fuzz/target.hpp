// What each fuzz target defines, and what they all use. `./dev fuzz` links one with libFuzzer, and the
// other builds link it with standalone.cpp.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace agentgpu::fuzz {

// A finding is a crash, an exception that comes out, or a failed `require`.
void run(std::string_view input);

// Well-formed inputs, for mutations to start from.
std::vector<std::string> seeds();

inline void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

template <typename T>
std::string bytes_of(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// An input read as a script. Beyond its end there are zeros.
class Script {
 public:
  explicit Script(std::string_view input) : rest_(input) {}

  [[nodiscard]] bool is_over() const { return rest_.empty(); }

  std::string_view take_bytes(size_t count) {
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(bytes.size());
    return bytes;
  }

  template <typename T>
  T take() {
    T value{};
    take_bytes(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  // A length of two bytes, and then that many.
  std::string_view take_text() { return take_bytes(take<uint16_t>()); }
  static std::string text(std::string_view bytes) {
    return bytes_of(static_cast<uint16_t>(bytes.size())).append(bytes);
  }

 private:
  std::string_view rest_;
};

}  // namespace agentgpu::fuzz

// Cuts PTX into words, strings and single marks of punctuation.
#pragma once

#include <cstdint>
#include <string_view>

namespace agentgpu::emulator {

class Lexer {
 public:
  explicit Lexer(std::string_view text) : rest_(text) { advance(); }

  // Empty at the end. A word includes its dots, as `ld.shared.u32` and `%tid.x` do.
  [[nodiscard]] std::string_view peek() const { return token_; }
  [[nodiscard]] uint32_t line() const { return line_; }

  // These throw Fault if the next token is not what they take.
  std::string_view take();
  int64_t take_number();
  std::string_view take_string();  // Without its quotes.
  void expect(std::string_view token);

  // Takes the next token only if it is this one.
  bool accept(std::string_view token);
  [[nodiscard]] bool is_at_number() const;

  [[noreturn]] void refuse(std::string_view wanted) const;

 private:
  void advance();
  void skip_blanks_and_comments();
  void skip(size_t bytes);

  std::string_view rest_;
  std::string_view token_;
  uint32_t line_ = 1;
};

}  // namespace agentgpu::emulator

#include "tests/emulator/parser/lexer.hpp"

#include <algorithm>
#include <charconv>

#include "tests/emulator/fault.hpp"

namespace agentgpu::emulator {
namespace {

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }

constexpr bool is_in_word(char c) {
  const bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
  return is_letter || is_digit(c) || c == '_' || c == '$' || c == '%' || c == '.';
}

}  // namespace

std::string_view Lexer::take() {
  const std::string_view token = token_;
  if (token.empty()) refuse("more");
  advance();
  return token;
}

bool Lexer::accept(std::string_view token) {
  if (token_ != token) return false;
  advance();
  return true;
}

void Lexer::expect(std::string_view token) {
  if (!accept(token)) refuse(fmt::format("`{}`", token));
}

bool Lexer::is_at_number() const { return token_ == "-" || (!token_.empty() && is_digit(token_.front())); }

int64_t Lexer::take_number() {
  const bool is_negative = accept("-");
  std::string_view digits = token_;
  if (digits.ends_with('U')) digits.remove_suffix(1);
  const int base = digits.starts_with("0x") ? 16 : digits.starts_with('0') ? 8 : 10;
  if (base == 16) digits.remove_prefix(2);
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  if (error != std::errc() || end != digits.data() + digits.size()) refuse("an integer");
  advance();
  return static_cast<int64_t>(is_negative ? 0 - value : value);
}

std::string_view Lexer::take_string() {
  if (token_.size() < 2 || !token_.starts_with('"') || !token_.ends_with('"')) refuse("a string");
  const std::string_view quoted = take();
  return quoted.substr(1, quoted.size() - 2);
}

void Lexer::refuse(std::string_view wanted) const {
  throw Fault("PTX line {}: expected {}, not {}", line_, wanted,
              token_.empty() ? "the end" : fmt::format("`{}`", token_));
}

void Lexer::advance() {
  skip_blanks_and_comments();
  size_t size = 0;
  for (; size < rest_.size() && is_in_word(rest_[size]); ++size) {
    if (rest_.substr(size + 1).starts_with("::")) size += 2;  // As in `.shared::cta`.
  }
  if (size == 0) size = rest_.starts_with('"') ? std::min(rest_.find('"', 1), rest_.size()) + 1 : 1;
  token_ = rest_.substr(0, size);
  rest_.remove_prefix(token_.size());
}

void Lexer::skip_blanks_and_comments() {
  while (!rest_.empty()) {
    if (rest_.front() >= 0 && rest_.front() <= ' ') {
      skip(1);
    } else if (rest_.starts_with("//")) {
      skip(rest_.find('\n'));
    } else if (rest_.starts_with("/*")) {
      skip(std::min(rest_.find("*/", 2), rest_.size()) + 2);
    } else {
      return;
    }
  }
}

void Lexer::skip(size_t bytes) {
  const std::string_view skipped = rest_.substr(0, bytes);
  line_ += static_cast<uint32_t>(std::ranges::count(skipped, '\n'));
  rest_.remove_prefix(skipped.size());
}

}  // namespace agentgpu::emulator

#include "program/toml_limits.hpp"

#include <algorithm>

#include "program/compile_error.hpp"
#include "program/suggest.hpp"
#include "shm/limits.hpp"

namespace agentgpu::program {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

bool is_ascii(char c) { return static_cast<unsigned char>(c) < 0x80; }

// The length of the string that `text` starts with. If it is not closed, toml++ will stop there too.
size_t string_bytes(std::string_view text) {
  const char mark = text.front();
  const std::string_view triple = mark == '"' ? R"(""")" : "'''";
  const bool is_multiline = text.starts_with(triple);
  for (size_t i = is_multiline ? triple.size() : 1; i < text.size(); ++i) {
    if (text[i] == '\\' && mark == '"') {
      ++i;
    } else if (!is_multiline && (text[i] == mark || text[i] == '\n')) {
      return i + 1;
    } else if (is_multiline && text.substr(i).starts_with(triple)) {
      return text.find_first_not_of(mark, i);
    }
  }
  return text.size();
}

size_t token_bytes(std::string_view text) {
  if (text.front() == '#') return text.find('\n');
  return text.front() == '"' || text.front() == '\'' ? string_bytes(text) : 1;
}

[[noreturn]] void refuse_character(uint32_t line, std::string_view rest) {
  const std::string_view found(rest.begin(), std::ranges::find_if(rest, is_ascii));
  refuse(line, "found {} outside a string; only ASCII can stand there, and quotes must be straight ones",
         quote(found));
}

}  // namespace

void screen(std::string_view text) {
  if (text.size() > limits::kProgramBytes) {
    refuse(1, "the program has {} bytes; the limit is {}", text.size(), limits::kProgramBytes);
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    refuse(1, "the file is UTF-16; save it as UTF-8");
  }
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());

  uint32_t line = 1;
  uint32_t key_parts = 1;
  uint32_t table_marks = 0;
  while (!text.empty()) {
    const char first = text.front();
    if (!is_ascii(first)) refuse_character(line, text);
    if (first == '\n' || first == '=' || first == ',') key_parts = 1;
    if (first == '.' && ++key_parts > kKeyParts) refuse(line, "a key has more than {} parts", kKeyParts);
    if ((first == '.' || first == '[') && ++table_marks > kTableMarks) {
      refuse(line, "too many tables: the limit is {} dots and brackets outside strings", kTableMarks);
    }
    const std::string_view token = text.substr(0, token_bytes(text));
    line += static_cast<uint32_t>(std::ranges::count(token, '\n'));
    text.remove_prefix(token.size());
  }
}

}  // namespace agentgpu::program

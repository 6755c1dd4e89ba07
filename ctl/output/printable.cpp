#include "ctl/output/printable.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/locale/utf.hpp>
#include <clocale>
#include <cwchar>
#include <optional>

namespace agentgpu::ctl {
namespace {

using CodePoint = std::optional<uint32_t>;  // None for a byte that is not UTF-8.

struct Character {
  size_t bytes;
  CodePoint code;
};

Character first_character(std::string_view text) {
  namespace utf = boost::locale::utf;
  const char* end = text.data();
  const uint32_t code = utf::utf_traits<char>::decode(end, text.data() + text.size());
  if (code == utf::illegal || code == utf::incomplete) return {1, std::nullopt};
  return {static_cast<size_t>(end - text.data()), code};
}

bool is_plain_ascii(char c) { return c >= ' ' && c <= '~'; }

// Terminals also obey U+0080 to U+009F.
bool is_control(uint32_t code) { return code < 0x20 || (code >= 0x7F && code <= 0x9F); }

bool changes_direction(uint32_t code) {
  return code == 0x061C || code == 0x200E || code == 0x200F || (code >= 0x202A && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

// Negative for what a terminal can't show. All output is UTF-8, whatever the user's locale.
int columns_of(CodePoint code) {
  if (!code || is_control(*code) || changes_direction(*code)) return -1;
  static const locale_t utf8 = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t before = ::uselocale(utf8);
  const int columns = ::wcwidth(static_cast<wchar_t>(*code));
  ::uselocale(before);
  return columns;
}

bool must_escape(CodePoint code, Escape escape) {
  if (escape == Escape::kAllInvisible) return columns_of(code) < 0;
  return code && is_control(*code) && *code != '\n';
}

}  // namespace

std::string printable(std::string_view text, Escape escape) {
  std::string safe;
  safe.reserve(text.size());
  while (true) {
    const size_t plain = std::ranges::find_if_not(text, is_plain_ascii) - text.begin();
    safe += text.substr(0, plain);
    text.remove_prefix(plain);
    if (text.empty()) return safe;

    const auto [bytes, code] = first_character(text);
    if (!must_escape(code, escape)) {
      safe += text.substr(0, bytes);
    } else if (!code) {
      safe += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
    } else {
      safe += *code <= 0xFFFF ? fmt::format("\\u{:04x}", *code) : fmt::format("\\U{:08x}", *code);
    }
    text.remove_prefix(bytes);
  }
}

size_t width_of(std::string_view text) {
  size_t width = 0;
  while (!text.empty()) {
    const auto [bytes, code] = first_character(text);
    width += columns_of(code);
    text.remove_prefix(bytes);
  }
  return width;
}

std::string_view head_of(std::string_view text, size_t width) {
  size_t end = 0;
  for (size_t used = 0; end < text.size();) {
    const auto [bytes, code] = first_character(text.substr(end));
    used += columns_of(code);
    if (used > width) break;
    end += bytes;
  }
  return text.substr(0, end);
}

}  // namespace agentgpu::ctl

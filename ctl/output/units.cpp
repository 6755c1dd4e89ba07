#include "ctl/output/units.hpp"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <clocale>
#include <cwchar>

namespace agentgpu::ctl::monitor {
namespace {

struct Glyph {
  size_t bytes;
  int width;      // Negative if it must be escaped.
  uint32_t code;  // 0 for a byte that is not UTF-8.
};

bool changes_direction(wchar_t code) {
  return code == 0x061C || code == 0x200E || code == 0x200F || (code >= 0x202A && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

// All output is UTF-8, whatever the user's locale.
Glyph first_glyph(std::string_view text) {
  static const locale_t utf8 = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t before = ::uselocale(utf8);
  wchar_t code = 0;
  std::mbstate_t state{};
  const size_t bytes = std::mbrtowc(&code, text.data(), text.size(), &state);
  const int width = changes_direction(code) ? -1 : ::wcwidth(code);
  ::uselocale(before);
  return bytes == 0 || bytes > text.size() ? Glyph{1, -1, 0}
                                           : Glyph{bytes, width, std::bit_cast<uint32_t>(code)};
}

std::string in_units(double number, const std::array<const char*, 5>& units) {
  size_t unit = 0;
  for (; number >= 999.5 && unit + 1 < units.size() && units[unit + 1] != nullptr; ++unit) number /= 1000;
  const bool is_whole = unit == 0 && number == static_cast<double>(static_cast<int64_t>(number));
  const int decimals = is_whole || number >= 99.95 ? 0 : number >= 9.995 ? 1 : 2;
  return fmt::format("{:.{}f}{}", number, decimals, units[unit]);
}

}  // namespace

std::string inert(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const Glyph glyph = first_glyph(text);
    const uint32_t code = glyph.code;
    if (glyph.width >= 0) {
      safe += text.substr(0, glyph.bytes);
    } else if (code == 0) {
      safe += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
    } else {
      safe += code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
    }
    text.remove_prefix(glyph.bytes);
  }
  return safe;
}

size_t width_of(std::string_view text) {
  size_t width = 0;
  while (!text.empty()) {
    const Glyph glyph = first_glyph(text);
    width += glyph.width;
    text.remove_prefix(glyph.bytes);
  }
  return width;
}

std::string_view head_of(std::string_view text, size_t width) {
  size_t end = 0;
  for (size_t used = 0; end < text.size();) {
    const Glyph glyph = first_glyph(text.substr(end));
    used += glyph.width;
    if (used > width) break;
    end += glyph.bytes;
  }
  return text.substr(0, end);
}

std::string brief(double number) { return in_units(number, {"", "k", "M", "G"}); }

std::string brief_bytes(uint64_t bytes) {
  return in_units(static_cast<double>(bytes), {" B", " kB", " MB", " GB", " TB"});
}

std::string brief_time(int64_t ns) { return in_units(static_cast<double>(ns), {"ns", "us", "ms", "s"}); }

std::string brief_age(int64_t ns) {
  const int64_t s = ns / 1'000'000'000;
  if (s < 60) return fmt::format("{}s", s);
  if (s < 3600) return fmt::format("{}m{:02}s", s / 60, s % 60);
  if (s < 86400) return fmt::format("{}h{:02}m", s / 3600, s / 60 % 60);
  return fmt::format("{}d{:02}h", s / 86400, s / 3600 % 24);
}

}  // namespace agentgpu::ctl::monitor

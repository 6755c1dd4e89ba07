// Makes any bytes safe to show on a terminal, and measures how wide they are there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace agentgpu::ctl {

enum class Escape : uint8_t {
  // Control characters other than line feeds. For messages, and for JSON and CSV, whose data must survive.
  kControls,
  // Also line feeds, changes of direction, characters with no width assigned, and bytes that aren't UTF-8.
  // For text that must stay on its line and in its column.
  kAllInvisible,
};

// Writes a character as "\u001b", which JSON also reads, and a byte that is not UTF-8 as "\xff".
std::string printable(std::string_view text, Escape escape = Escape::kControls);

// In a terminal's columns. This and the next take text that was escaped with `kAllInvisible`.
size_t width_of(std::string_view text);
// The longest start that fits.
std::string_view head_of(std::string_view text, size_t width);

}  // namespace agentgpu::ctl

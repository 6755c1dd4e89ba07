// Names and figures as they stand in a table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace agentgpu::ctl::monitor {

// Escapes whatever would not just show: controls, line breaks, changes of direction, and bytes that aren't
// UTF-8.
std::string inert(std::string_view text);

// In a terminal's columns. This and the next take inert text.
size_t width_of(std::string_view text);
// The longest start that fits.
std::string_view head_of(std::string_view text, size_t width);

// Each in three digits: "1.28M", "212 MB", "1.31ms".
std::string brief(double number);
std::string brief_bytes(uint64_t bytes);
std::string brief_time(int64_t ns);

// In its two largest units: "45s", "3m12s", "2d04h".
std::string brief_age(int64_t ns);

}  // namespace agentgpu::ctl::monitor

// Checks a text before toml++ parses it. That library recurses once for each part of a dotted key, and
// searches a list of all tables for each table that it meets, so both need a limit.
#pragma once

#include <cstdint>
#include <string_view>

namespace agentgpu::program {

inline constexpr uint32_t kKeyParts = 16;         // The deepest key that means anything has five.
inline constexpr uint32_t kTableMarks = 1 << 16;  // Dots and opening brackets; the most rules need 38,000.

// Throws `Error` for a text past one of these limits or `limits::kProgramBytes`, or with a character
// outside its strings and comments that is not ASCII.
void screen(std::string_view text);

}  // namespace agentgpu::program

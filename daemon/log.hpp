// The daemon's log, on standard error: one line for each message. Any thread may write to it.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string_view>

namespace agentgpu::daemon {

enum class Level : uint8_t { kError, kWarning, kInfo, kDebug };
inline constexpr std::array<std::string_view, 4> kLevelNames{"error", "warning", "info", "debug"};

// Each call site has a rate limit of its own, so a flood of one message hides no other.
inline constexpr uint32_t kLogLinesMax = 100;
inline constexpr std::chrono::seconds kLogWindow{10};

void set_log_level(Level level);

// Only an error waits for a reader that has fallen behind. Clang 14 has no std::source_location.
void log(Level level, std::string_view text, const char* file = __builtin_FILE(),
         int line = __builtin_LINE());

// Says how many lines were dropped since the last call, if any were.
void log_dropped_lines();

}  // namespace agentgpu::daemon

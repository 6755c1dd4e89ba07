// The benchmark's scripted agent: the event that it sends `tool_loop` next, and the decision that it expects.
#pragma once

#include <fmt/format.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "agentgpu/agentgpu.hpp"
#include "program/presets.hpp"
#include "shm/limits.hpp"

namespace agentgpu::bench {

// The preset runs under this name, so that a user's own `tool_loop` stays the newest version.
inline constexpr const char* kProgram = "agentgpuctl_bench";

// Gives a `tool_loop` program, by default the preset, under the name kProgram.
inline std::string program_text(std::string_view tool_loop = program::preset("tool_loop").value()) {
  constexpr std::string_view kNameLine = "name = \"tool_loop\"";
  std::string text(tool_loop);
  const size_t at = text.find(kNameLine);
  if (at == std::string::npos) throw std::logic_error("the tool_loop program has no line with its name");
  return text.replace(at, kNameLine.size(), std::string("name = \"") + kProgram + '"');
}

inline void load_program(const std::string& socket, const std::string& text = program_text()) {
  load("tool_loop.toml", text, socket);
}

// A key is as long as a short id: hex digits, first the benchmark run's and then the agent's.
using KeyText = std::array<char, 12>;

inline std::string_view write_key(KeyText& text, uint32_t prefix, uint32_t agent) {
  static_assert(limits::kSessions <= 1 << 28);
  fmt::format_to(text.data(), "{:05x}{:07x}", prefix % (1 << 20), agent);
  return {text.data(), text.size()};
}

// With these, no session ends and no timer fires while the benchmark runs. An endless timer is not armed.
inline constexpr int64_t kDayMs = 86'400'000;
inline constexpr int64_t kEndless = int64_t{1} << 46;

struct Timers {
  int64_t timeout_ms = kDayMs;  // Of each call.
  int64_t deadline_ms = kEndless;
};

constexpr auto settings_with(Timers timers) {
  return std::to_array<std::pair<const char*, int64_t>>({
      {"max_steps", kEndless},
      {"max_tokens", kEndless},
      {"turns", kEndless},
      {"max_ms", timers.deadline_ms},
      {"model_timeout_ms", timers.timeout_ms},
      {"tool_timeout_ms", timers.timeout_ms},
  });
}

// Where an agent is. In each state it has one kind of event to send.
enum State : uint8_t { kThinking, kListening, kActing };

struct Vocabulary {
  const char* state;
  const char* event;
  const char* first_field;  // Only a reply is sent with more: `tool_calls` and `signature`.
};
inline constexpr auto kVocabulary = std::to_array<Vocabulary>({
    {.state = "thinking", .event = "reply", .first_field = "tokens"},
    {.state = "listening", .event = "message", .first_field = nullptr},
    {.state = "acting", .event = "result", .first_field = "failed"},
});

// Where a step must leave a session.
struct Position {
  State state = kThinking;
  uint8_t copies = 0;      // Of the call that the step issues, if any.
  uint8_t next_index = 0;  // A join is answered from its last copy down.
};

struct alignas(8) Move {
  uint16_t first_value = 0;
  uint8_t tool_calls = 0;
  uint8_t field_count = 0;
  bool answers_call = false;
  Position to;
};

inline constexpr Position kAskingModel{.state = kThinking, .copies = 1};

// A roll of the die picks the move: of 16 replies 2 are text, 11 call one tool, 2 call two, 1 three.
inline constexpr uint32_t kRolls = 16;
inline constexpr uint32_t kJoinMax = 3;
inline constexpr std::array<uint8_t, kRolls> kToolCalls{0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 3};

constexpr Move reply(uint32_t roll) {
  const auto tokens = static_cast<uint16_t>(400 + 250 * roll);
  const uint8_t calls = kToolCalls[roll];
  if (calls == 0) return {.first_value = tokens, .field_count = 1, .answers_call = true, .to = {kListening}};
  const Position to{.state = kActing, .copies = calls, .next_index = static_cast<uint8_t>(calls - 1)};
  return {.first_value = tokens, .tool_calls = calls, .field_count = 3, .answers_call = true, .to = to};
}

constexpr Move result(uint32_t roll, uint32_t index) {
  const Position joining{.state = kActing, .next_index = static_cast<uint8_t>(index - 1)};
  const uint16_t failed = roll == 0 ? 1 : 0;
  const Position to = index == 0 ? kAskingModel : joining;
  return {.first_value = failed, .field_count = 1, .answers_call = true, .to = to};
}

// A table, since branches on a random mix of states would cost the client more than all else it does.
inline constexpr auto kMoves = [] {
  std::array<std::array<Move, kRolls>, kActing + kJoinMax> moves{};
  for (uint32_t roll = 0; roll < kRolls; ++roll) {
    moves[kThinking][roll] = reply(roll);
    moves[kListening][roll] = {.to = kAskingModel};
    for (uint32_t index = 0; index < kJoinMax; ++index) moves[kActing + index][roll] = result(roll, index);
  }
  return moves;
}();

constexpr const Move& move_from(Position from, uint32_t roll) {
  return kMoves[from.state + from.next_index][roll];
}

}  // namespace agentgpu::bench

// The benchmark's scripted agents: their lives in `tool_loop`, as the events that they send and the decisions
// that they expect.
//
// The proportions are those of 200 sessions of tau2-bench; see docs/internals/benchmark.md.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "agentgpu/agentgpu.hpp"
#include "ctl/bench/figures.hpp"
#include "program/presets.hpp"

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

// Keys as long as a UUID, like those that the Python package makes up. No two are equal.
class Keys {
 public:
  using Text = std::array<char, 36>;

  explicit Keys(uint32_t prefix) { fmt::format_to(start_.data(), "agentgpuctl/{:08x}", prefix); }

  std::string_view write_next(Text& text) {
    text = start_;
    std::to_chars(text.end() - kDigits, text.end(), number_++, 16);
    return {text.data(), text.size()};
  }

 private:
  static constexpr int kDigits = 16;

  Text start_{};
  uint64_t number_ = uint64_t{1} << 4 * (kDigits - 1);
};

// With these, no timer fires while the benchmark runs. An endless timer is not armed.
inline constexpr int64_t kDayMs = 86'400'000;
inline constexpr int64_t kEndless = int64_t{1} << 46;

struct Timers {
  int64_t timeout_ms = kDayMs;  // Of each call.
  int64_t deadline_ms = kEndless;
};

// In billionths of a dollar, as the Python package counts. No life reaches the limit.
inline constexpr int64_t kTokenCost = 2'000;
inline constexpr int64_t kCostMax = 5'000'000'000;

enum State : uint8_t { kThinking, kListening, kActing, kDone };
inline constexpr std::array kStateNames{"thinking", "listening", "acting", "done"};

enum Event : uint8_t { kReply, kResult, kFailedResult, kMessage };

// The fields are those that the Python package sends. A reply's go on with `tool_calls`, `signature` and
// `cost`.
struct EventShape {
  const char* name;
  const char* first_field;
  uint8_t field_count;
  bool answers_call;
};
inline constexpr auto kEventShapes = std::to_array<EventShape>({
    {.name = "reply", .first_field = "tokens", .field_count = 4, .answers_call = true},
    {.name = "result", .first_field = "failed", .field_count = 0, .answers_call = true},
    {.name = "result", .first_field = "failed", .field_count = 1, .answers_call = true},
    {.name = "message", .first_field = "number", .field_count = 1, .answers_call = false},
});

// An event, and where it must leave its session. A life's first move stands for its open.
struct alignas(8) Move {
  uint16_t first_value = 0;
  Event event = kReply;
  uint8_t index = 0;  // Of the copy that it answers.
  State to = kThinking;
  uint8_t copies = 0;  // Of the call that the step issues, if any,
  uint8_t step = 0;    // and that call's first argument.
};

// A session's vars after a move.
struct Progress {
  [[nodiscard]] std::array<int64_t, 5> result() const {
    return {steps, tool_calls, tokens, tokens * kTokenCost, messages};
  }

  int32_t steps = 0;
  int32_t tool_calls = 0;
  int32_t tokens = 0;
  int32_t messages = 0;
  int32_t turns = 0;
};

// Seeded lives, one after another. Tables, since branches on a random mix of states would cost the client
// more than all else that it does.
class Script {
 public:
  using Place = uint16_t;                 // Of a move.
  static constexpr uint32_t kLives = 64;  // Few enough to stay in the first-level cache.

  Script() {
    for (uint32_t life = 0; life < kLives; ++life) add_life(kReplies[life % kReplies.size()]);
    if (moves_.size() > UINT16_MAX) throw std::logic_error("the script has too many moves");
  }

  [[nodiscard]] const Move& move(Place place) const { return moves_[place]; }
  [[nodiscard]] const Progress& progress(Place place) const { return progress_[place]; }

  // These choose by the high bits of `random`.
  [[nodiscard]] Place any_start(uint64_t random) const { return one_of(starts_, random); }
  [[nodiscard]] Place any_model_call(uint64_t random) const { return one_of(model_calls_, random); }

 private:
  // The model's replies in a life: the mean of each sixteenth of the traced sessions.
  static constexpr std::array kReplies{6, 7, 8, 9, 10, 11, 12, 13, 14, 14, 15, 16, 18, 19, 21, 54};

  static Place one_of(const std::vector<Place>& places, uint64_t random) {
    return places[(random >> 32) * places.size() >> 32];
  }

  int roll(int sides) { return static_cast<int>((next_random(random_) >> 32) % sides); }

  // Of 100 replies before the last, 46 are text, 52 call one tool, and 2 call two to five.
  int roll_tool_calls() {
    const int percent = roll(100);
    return percent < 46 ? 0 : percent < 98 ? 1 : 2 + roll(4);
  }

  void add_life(int replies) {
    std::vector<int> tool_calls(replies);
    std::generate(tool_calls.begin(), tool_calls.end() - 1, [this] { return roll_tool_calls(); });
    now_ = {.turns = static_cast<int32_t>(std::ranges::count(tool_calls, 0))};
    starts_.push_back(static_cast<Place>(moves_.size()));
    add_model_call({});
    for (const int calls : tool_calls) calls == 0 ? add_text_reply() : add_tool_round(calls);
  }

  Move count_reply() {
    const int tokens = 4'000 + roll(6'000);
    ++now_.steps;
    now_.tokens += tokens;
    return {.first_value = static_cast<uint16_t>(tokens), .event = kReply};
  }

  // The user answers all but the last.
  void add_text_reply() {
    Move reply = count_reply();
    reply.to = --now_.turns == 0 ? kDone : kListening;
    add(reply);
    if (reply.to == kDone) return;
    add_model_call({.first_value = static_cast<uint16_t>(++now_.messages), .event = kMessage});
  }

  // 3 of 100 tools fail.
  void add_tool_round(int calls) {
    Move reply = count_reply();
    reply.to = kActing;
    reply.copies = static_cast<uint8_t>(calls);
    reply.step = static_cast<uint8_t>(now_.steps);
    now_.tool_calls += calls;
    add(reply);
    for (int index = calls - 1; index >= 0; --index) {
      const Move result{.first_value = 1,
                        .event = roll(100) < 3 ? kFailedResult : kResult,
                        .index = static_cast<uint8_t>(index),
                        .to = kActing};
      index == 0 ? add_model_call(result) : add(result);
    }
  }

  void add_model_call(Move move) {
    move.to = kThinking;
    move.copies = 1;
    move.step = static_cast<uint8_t>(now_.steps + 1);
    model_calls_.push_back(static_cast<Place>(moves_.size()));
    add(move);
  }

  void add(const Move& move) {
    moves_.push_back(move);
    progress_.push_back(now_);
  }

  std::vector<Move> moves_;
  std::vector<Progress> progress_;
  std::vector<Place> starts_;
  std::vector<Place> model_calls_;
  Progress now_;
  uint64_t random_ = kSeed;
};

}  // namespace agentgpu::bench

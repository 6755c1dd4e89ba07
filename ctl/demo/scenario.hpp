// What happens to each agent of the demo. What the daemon should make of it is in script.hpp.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace agentgpu::ctl::demo {

// A timeout either is answered, and then too long to fire, or fires because nobody answers. So no
// decision depends on how busy the machine is.
inline constexpr int64_t kLongTimeoutMs = 86'400'000;
inline constexpr int64_t kUnlimited = INT64_MAX;

// The vars of tool_loop that a session overrides.
struct Settings {
  int64_t max_steps = 50;
  int64_t max_tool_calls = kUnlimited;
  int64_t max_tokens = 1'000'000;
  int64_t max_cost = kUnlimited;
  int64_t max_ms = kUnlimited;  // Or 0, for the same reason as with the timeouts.
  int64_t max_repeats = 3;
  int64_t max_parallel = 128;
  int64_t max_attempts = 5;
  int64_t backoff_ms = 1;
  int64_t model_timeout_ms = kLongTimeoutMs;
  int64_t tool_timeout_ms = kLongTimeoutMs;
  int64_t turns = 1;
  int64_t reserve = 0;
};

struct ModelCall {
  enum class Outcome : uint8_t { kReply, kFailure, kPermanentFailure, kSilence };
  enum class Tools : uint8_t { kAnswer, kAnswerTwice, kAnswerLate, kNeverAnswer };
  enum class Stop : uint8_t { kComplete, kCutOff, kRefusal };  // Numbered as in a reply.

  Outcome outcome = Outcome::kReply;
  Tools tools = Tools::kAnswer;
  Stop stop = Stop::kComplete;
  uint32_t tool_calls = 0;  // None in a text reply.
  uint32_t failed_tools = 0;
  int64_t tokens = 0;
  int64_t cost = 0;
  int64_t signature = 0;
  int64_t retry_after_ms = 0;
};

// If the session outlives its calls, it is cancelled.
struct Scenario {
  Settings settings;
  std::vector<ModelCall> calls;
  int64_t reservations = 0;  // That the shared budget grants.
};

// Both give at most `count_max` scenarios. The first fourteen seeded ones lead to every ending.
std::vector<Scenario> seeded_scenarios(uint64_t seed, size_t count_max);
std::vector<Scenario> recorded_scenarios(const std::string& path, uint64_t seed, size_t count_max);

}  // namespace agentgpu::ctl::demo

// The names and states of perf/peers/tool_loop.toml, numbered at compile time.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "shm/catalog.hpp"

namespace agentgpu::perf::handwritten {

// Where a step can rest. The last two are what else a rule can come to.
enum State : uint8_t {
  kThinking,
  kActing,
  kListening,
  kReserving,
  kQueueing,
  kBackingOff,
  kDone,  // From here on they are final.
  kCancelled,
  kFailed,
  kRefused,
  kCutOff,
  kOutOfBudget,
  kOutOfSteps,  // These seven are in the order of the var `limit`.
  kOutOfToolCalls,
  kOutOfTokens,
  kOutOfCost,
  kOutOfTime,
  kLooping,
  kTooManyTools,
  kFaulted,
  kStays,
  kNoRule
};

inline constexpr uint32_t kVarCount = 29;
inline constexpr shm::Name kFirstStateName = 1 + kVarCount;

// clang-format off
inline constexpr auto kNames = std::to_array<std::string_view>({
    "",
    // In the order of `AllVars`.
    "tokens", "cost", "failed_tools", "asked", "seen", "messages", "steps", "attempts", "tool_calls",
    "repeats", "last_signature", "earlier_signature", "turns", "turn_start", "limit", "delay_ms",
    "max_steps", "max_tool_calls", "max_tokens", "max_cost", "max_repeats", "max_parallel",
    "model_timeout_ms", "tool_timeout_ms", "max_ms", "max_attempts", "backoff_ms", "wrap_up", "reserve",
    // In the order of `State`.
    "thinking", "acting", "listening", "reserving", "queueing", "backing_off", "done", "cancelled", "failed",
    "refused", "cut_off", "out_of_budget", "out_of_steps", "out_of_tool_calls", "out_of_tokens",
    "out_of_cost", "out_of_time", "looping", "too_many_tools", "faulted",
    // Events, and the remaining fields, effects and args.
    "reply", "failure", "lost", "result", "reservation", "message", "finish", "cancel",
    "signature", "stop", "retry_after_ms", "permanent", "granted", "left", "number",
    "call_model", "run_tool", "step", "attempt", "amount",
    "agentgpuctl_bench"});
// clang-format on

consteval shm::Name name(std::string_view text) {
  const auto place = static_cast<size_t>(std::ranges::find(kNames, text) - kNames.begin());
  return kNames.at(place) == text ? static_cast<shm::Name>(place) : shm::Name{0};  // A typo won't compile.
}
static_assert(name("reserve") == kVarCount && name("faulted") == kFirstStateName + kFaulted);

inline constexpr shm::Name kProgram = name("agentgpuctl_bench");

// Tells clients what the numbers stand for.
inline void fill_catalog(shm::Catalog& catalog) {
  for (const std::string_view text : kNames) {
    if (!text.empty())
      catalog.published[catalog.published_count++] = static_cast<shm::Name>(catalog.name_count);
    text.copy(catalog.names[catalog.name_count++].data(), text.size());
  }
  catalog.versions[0] = {.program = kProgram, .var_count = kVarCount, .number = 1, .vars = {}};
  for (shm::Name var = 0; var < kVarCount; ++var) catalog.versions[0].vars[var] = var + 1;

  auto& states = catalog.states;
  for (shm::Name state = 0; state <= kFaulted; ++state) {
    states[state].name = kFirstStateName + state;
    if (state < kDone) continue;
    const shm::Name detail = state == kFailed ? name("attempts") : name("asked");
    states[state].args = {name("steps"), name("tool_calls"), name("tokens"),
                          name("cost"),  name("messages"),   detail};
  }
  states[kThinking].effect = name("call_model");
  states[kThinking].args = {name("step"), name("attempt"), name("failed_tools"), name("messages"),
                            name("wrap_up")};
  states[kActing].effect = name("run_tool");
  states[kActing].args = {name("step")};
  states[kReserving].effect = name("reserve");
  states[kReserving].args = {name("amount")};
}

}  // namespace agentgpu::perf::handwritten

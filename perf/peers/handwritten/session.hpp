// A session's state, with all 64 bits of every var. A usual event waits for memory more than for anything
// else, so what it needs is packed into three cache lines. Settings are shared.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>

#include "perf/peers/handwritten/vocabulary.hpp"

namespace agentgpu::perf::handwritten {

inline constexpr int64_t kNever = INT64_MAX;
inline constexpr int64_t kNsPerMs = 1'000'000;

struct Vars {
  int64_t tokens = 0, cost = 0, failed_tools = 0, asked = 0, seen = 0, messages = 0, steps = 0;
  int64_t attempts = 0, tool_calls = 0, repeats = 0, last_signature = 0, earlier_signature = 0;
  int64_t turns = 1, turn_start = 0, limit = 0;
};

// The vars that no rule sets.
struct Settings {
  int64_t max_steps = 50, max_tool_calls = kNever, max_tokens = 1'000'000, max_cost = kNever;
  int64_t max_repeats = 3, max_parallel = 128, model_timeout_ms = 600'000, tool_timeout_ms = 300'000;
  int64_t max_ms = kNever, max_attempts = 5, backoff_ms = 500, wrap_up = 0, reserve = 0;

  auto operator<=>(const Settings&) const = default;
};

struct AllVars {
  Vars usual;
  int64_t delay_ms = 0;
  Settings settings;
};
using VarArray = std::array<int64_t, kVarCount>;

inline constexpr uint32_t kCopiesInWord = 32;

// What only an open and rare steps touch.
struct alignas(64) Annex {
  int64_t seq;
  int64_t opened_ns;
  int64_t deadline_ns;
  int64_t delay_ms;
  uint32_t owner_tag;
  std::array<uint32_t, limits::kCopies / kCopiesInWord - 1> answered;
};

// A call's args are not stored: no rule changes what they are made of while the call is out.
struct alignas(256) Session {
  shm::Key key;
  uint64_t run;       // 0 in a vacant record.
  int64_t expiry_ns;  // From then on its age is `max_ms` at least.
  int64_t timeout_ns;
  int64_t queued_ns;  // The record's entry among the timers, which may be too early. It outlasts the session.
  uint32_t answered;  // The first copies.
  uint32_t settings;  // See `SharedSettings`.
  uint32_t call;
  uint32_t history;  // Rules run so far; it seeds the jitter.
  uint16_t count;
  uint16_t pending;
  State state;
  shm::Reason fault;
  bool has_seq;
  Vars vars;
  Annex annex;
};
inline constexpr size_t kUsualBytes = offsetof(Session, annex);
static_assert(kUsualBytes == 192 && sizeof(Session) == 256);

}  // namespace agentgpu::perf::handwritten

// A session's state, with all 64 bits of every var. A usual event waits for memory more than for anything
// else, so what it needs is packed into four cache lines, and the rest is kept apart.
#pragma once

#include <array>
#include <cstdint>

#include "perf/peers/handwritten/vocabulary.hpp"

namespace agentgpu::perf::handwritten {

inline constexpr int64_t kNever = INT64_MAX;
inline constexpr int64_t kNsPerMs = 1'000'000;

// What changes most often comes first, so that few lines are written back.
struct Vars {
  int64_t tokens = 0, cost = 0, failed_tools = 0, asked = 0, seen = 0, messages = 0, steps = 0;
  int64_t attempts = 0, tool_calls = 0, repeats = 0, last_signature = 0, earlier_signature = 0;
  int64_t turns = 1, turn_start = 0, limit = 0;
  int64_t max_steps = 50, max_tool_calls = kNever, max_tokens = 1'000'000, max_cost = kNever;
  int64_t max_repeats = 3, max_parallel = 128, model_timeout_ms = 600'000, tool_timeout_ms = 300'000;
};

struct RareVars {
  int64_t max_ms = kNever, max_attempts = 5, backoff_ms = 500, delay_ms = 0, wrap_up = 0, reserve = 0;
};

struct AllVars {
  Vars usual;
  RareVars rare;
};
using VarArray = std::array<int64_t, kVarCount>;

// A call's args are not stored: no rule changes what they are made of while the call is out.
struct alignas(256) Session {
  shm::Key key;
  uint64_t run;
  int64_t expiry_ns;  // From then on its age is `max_ms` at least.
  int64_t timeout_ns;
  int64_t queued_ns;  // Its entry among the timers, which may be too early.
  uint64_t answered;  // The first 64 copies.
  uint32_t call;
  uint32_t history;  // Rules run so far; it seeds the jitter.
  uint16_t count;
  uint16_t pending;
  State state;
  shm::Reason fault;
  bool wraps_up;  // These two stand for settings, which never change.
  bool reserves;
  Vars vars;
};
static_assert(sizeof(Session) == 256);

struct Annex {
  int64_t seq;
  int64_t opened_ns;
  int64_t deadline_ns;
  uint32_t owner_tag;
  bool has_seq;
  std::array<uint64_t, limits::kCopies / 64 - 1> answered;
  RareVars vars;
};

}  // namespace agentgpu::perf::handwritten

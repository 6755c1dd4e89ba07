// What entering a state does to a session's timeout, call and words. `Transition` and `PlainStep` both use
// it.
#pragma once

#include <array>

#include "device/rules/frame.hpp"
#include "device/sessions/timer_tree.hpp"

namespace agentgpu::device {

template <uint32_t ArgsMax, typename AnyFrame>
AGENTGPU_LANE void store_args(SessionParts session, const StateEntry& state, AnyFrame& frame) {
  AGENTGPU_ASSERT(state.arg_count <= ArgsMax);
  int64_t* const args = args_of(session, state);
  AGENTGPU_UNROLL
  for (uint32_t i = 0; i < ArgsMax; ++i) {
    if (i == state.arg_count) break;
    args[i] = frame[bytecode::kFirstArg + i];
  }
}

// Notes whether the stored args fit a decision's first slot.
AGENTGPU_LANE void measure_args(Session& session, const StateEntry& state) {
  const int64_t* const args = args_of(session, state);
  bool is_wide = state.arg_count > shm::DecisionHead::kNarrowValues;
  for (uint32_t i = 0; i != state.arg_count; ++i) is_wide |= static_cast<int32_t>(args[i]) != args[i];
  session.clear(Session::kWideArgs);
  session.set(is_wide ? Session::kWideArgs : 0);
}

// Issues the state's call and starts its timeout. The caller sets the state's number and the flags, and
// passes the due time to `TimerTree::update`.
template <typename Team, uint32_t ArgsMax, typename AnyFrame>
AGENTGPU_LANE void enter_state(SessionParts session, const StateEntry& state, AnyFrame& frame,
                               uint16_t copies, int64_t now_ns) {
  Session& header = session.header;
  header.count = header.pending = copies;
  header.call += copies > 0 ? 1 : 0;
  header.timeout_ns = state.has_timeout ? due_after(now_ns, frame[bytecode::kTimeoutMs]) : kNever;
  store_args<ArgsMax>(session, state, frame);

  int64_t* after_args = args_of(session, state) + state.arg_count;
  if (state.times_delivery) *after_args++ = frame[bytecode::kTimeoutMs];
  uint32_t cleared = 0;
  if constexpr (TakesStrips<Team>) {
    // A single copy has no word for answers. A branch on that would be hard to predict.
    int64_t unused = 0;
    const std::array<int64_t*, 2> first_word{&unused, after_args};
    *first_word[copies > 1] = 0;
    cleared = 1;
  }
  for (; cleared < answered_words(copies); ++cleared) after_args[cleared] = 0;
}

}  // namespace agentgpu::device

// What entering a state does to a session's record. `Transition` and `FastPath` both use it.
#pragma once

#include <array>

#include "device/rules/frame.hpp"
#include "device/sessions/timer_tree.hpp"

namespace agentgpu::device {

// The call that a state issues, or its result. The fast path passes constants here, and the compiler then
// drops the loops and branches that they rule out.
struct CallShape {
  uint16_t copies;
  uint32_t arg_count;
  bool may_be_wide;  // If not, the args are known to fit a decision's first slot.
};

template <typename Frame>
AGENTGPU_LANE void store_args(Session& session, const StateEntry& state, Frame frame, CallShape shape) {
  int64_t* const args = args_of(session, state);
  bool is_wide = shape.arg_count > shm::DecisionHead::kNarrowValues;
  for (uint32_t i = 0; i != shape.arg_count; ++i) {
    args[i] = frame[bytecode::kFirstArg + i];
    is_wide |= shape.may_be_wide && static_cast<int32_t>(args[i]) != args[i];
  }
  session.clear(Session::kWideArgs);
  session.set(is_wide ? Session::kWideArgs : 0);
}

// Issues the state's call and starts its timeout. The caller then passes the due time to `TimerTree::update`.
template <typename Team, typename Frame>
AGENTGPU_LANE void enter_state(Session& session, uint32_t number, const StateEntry& state, Frame frame,
                               CallShape shape, int64_t now_ns) {
  session.state = number;
  session.count = session.pending = shape.copies;
  session.call += shape.copies > 0 ? 1 : 0;
  session.timeout_ns = state.has_timeout ? due_after(now_ns, frame[bytecode::kTimeoutMs]) : kNever;
  store_args(session, state, frame, shape);

  int64_t* after_args = args_of(session, state) + shape.arg_count;
  if (state.times_delivery) *after_args++ = frame[bytecode::kTimeoutMs];
  uint32_t cleared = 0;
  if constexpr (TakesStrips<Team>) {
    // A single copy has no word for answers. A branch on that would be hard to predict.
    const std::array<int64_t*, 2> first_word{&frame[bytecode::kIndex], after_args};
    *first_word[shape.copies > 1] = 0;
    cleared = 1;
  }
  for (; cleared < answered_words(shape.copies); ++cleared) after_args[cleared] = 0;
  session.clear(Session::kDelivered);
  session.set(Session::kUnseen);
}

}  // namespace agentgpu::device

// For a team of one thread: routes the events whose session was guessed right, in a loop that makes no calls.
#pragma once

#include <span>

#include "device/round/transition.hpp"

namespace agentgpu::device {

template <typename Team>
class EventRouter {
 public:
  explicit EventRouter(const Shard& shard) : shard_(shard) {}

  // Lists the other steps, and returns how many those are.
  [[nodiscard, gnu::noinline]] uint32_t route(std::span<const uint16_t> members, uint16_t* others) const {
    const TablesView tables = shard_.tables;
    Scratch& scratch = *shard_.scratch;
    Step* const steps = scratch.steps.data();
    uint32_t other_count = 0;
    for (const uint16_t i : members) {
      Step& step = steps[i];
      if (is_found(step) && i < scratch.windows[step.window].end) [[likely]] {
        step.state = step.session().state;
        Transition<Team>::route_event(tables, step, *step.input);
      } else {
        others[other_count++] = i;
      }
    }
    return other_count;
  }

 private:
  // A notice that is owed has to go out before the step.
  static bool is_found(const Step& step) {
    return step.kind == Step::Kind::kEvent && step.record != nullptr &&
           step.session().is_named(key_of(*step.input), step.space) &&
           !step.session().is(Session::kOwesNotice);
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device

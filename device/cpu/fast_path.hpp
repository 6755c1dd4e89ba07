// The commonest step, for many lanes at once: an event from the session's owner, where the session is on no
// list or queue and the decision fits one slot. The loops here make no calls, and look up what depends on the
// state only once. Any unusual step is left untouched, for `Transition` and `Publisher`.
#pragma once

#include "device/cpu/session_prefetch.hpp"
#include "device/cpu/strip.hpp"
#include "device/round/decision_writer.hpp"
#include "device/round/transition.hpp"

namespace agentgpu::device {

template <typename Team>
class FastPath {
 public:
  explicit FastPath(const Shard& shard) : shard_(shard) {}

  // Routes the plain events, and lists the other steps. Returns how many those are.
  [[nodiscard, gnu::noinline]] uint32_t route(std::span<const uint16_t> members, uint16_t* others) const {
    const TablesView tables = shard_.tables;
    const SessionPrefetcher<Team> prefetcher(shard_);
    Scratch& scratch = *shard_.scratch;
    Step* const steps = scratch.steps.data();
    const std::span<const uint64_t> ahead = prefetcher.hashes();
    uint32_t other_count = 0;
    for (size_t k = 0; k < members.size(); ++k) {
      if (k < ahead.size()) prefetcher.fetch_bucket(ahead[k]);
      const uint16_t i = members[k];
      Step& step = steps[i];
      if (is_plain(step) && i < scratch.windows[step.window].end) [[likely]] {
        step.is_plain = true;
        step.state = step.session().state;
        Transition<Team>::route_event(tables, step, *step.input);
      } else {
        others[other_count++] = i;
      }
    }
    return other_count;
  }

  // Fills the frames of the plain events that are to be applied. Returns their lanes.
  [[nodiscard, gnu::noinline]] LaneSet begin(Strip& strip, std::span<const uint16_t> members) const {
    Step* const steps = shard_.scratch->steps.data();
    const int64_t now_ns = shard_.state->now_ns;
    const Fetches fetches = strip.fetches;
    int64_t* const frames = strip.frames();
    LaneSet begun = first_lanes(members.size());
    for (size_t lane = 0; lane < members.size(); ++lane) {
      fetches.before_rules(lane);
      Step& step = *(strip.steps[lane] = &steps[members[lane]]);
      if (!step.is_plain || !Transition<Team>::begin_plainly(shard_, now_ns, step,
                                                             Frame<kStripMax>(frames + lane))) [[unlikely]]
        begun &= ~(1U << lane);
    }
    return begun;
  }

  // For lanes that `begin` took, and whose rules have ended alike. Returns those that it has finished.
  [[nodiscard]] LaneSet finish(const Strip& strip, LaneSet lanes, RuleProgress progress) const {
    const StateEntry& state = shard_.tables.states[progress.state];
    if (lanes == 0 || state.has_report) return 0;
    if (progress.outcome == Outcome::kRemained) return remain(strip, lanes, progress);
    if (progress.outcome != Outcome::kEntered || state.is_final || state.queue != 0) return 0;
    if (strip.frame(std::countr_zero(lanes))[bytecode::kPending] == 0)
      return state.arg_count == 0 ? enter<0, false>(strip, lanes, progress) : 0;
    static_assert(shm::DecisionHead::kNarrowValues == 5);
    switch (state.arg_count) {
      case 0: return enter<0, true>(strip, lanes, progress);
      case 1: return enter<1, true>(strip, lanes, progress);
      case 2: return enter<2, true>(strip, lanes, progress);
      case 3: return enter<3, true>(strip, lanes, progress);
      case 4: return enter<4, true>(strip, lanes, progress);
      case 5: return enter<5, true>(strip, lanes, progress);
      default: return 0;
    }
  }

 private:
  static bool is_plain(const Step& step) {
    if (step.kind != Step::Kind::kEvent || step.record == nullptr) return false;
    const Session& session = step.session();
    return session.is_named(key_of(*step.input), step.space) &&
           !session.is(Session::kOwesNotice | Session::kQueued) && step.sender->handle == session.owner &&
           step.sender->queue == 0;
  }

  // `try_lane` returns whether it has finished the step.
  template <typename TryLane>
  LaneSet finish_each(const Strip& strip, LaneSet lanes, TryLane try_lane) const {
    const Fetches fetches = strip.fetches;
    int64_t* const frames = strip.frames();
    LaneSet done = lanes;
    each_lane(lanes, [&](uint32_t lane) {
      fetches.after_rules(lane);
      if (!try_lane(*strip.steps[lane], Frame<kStripMax>(frames + lane))) [[unlikely]]
        done &= ~(1U << lane);
    });
    shard_.state->totals[static_cast<uint32_t>(shm::Status::kApplied)] += std::popcount(done);
    return done;
  }

  // Returns the head of its decision, which so far shows no call.
  shm::DecisionHead& conclude(Step& step, RuleProgress progress) const {
    const shm::InputSlot& input = *step.input;
    Session& session = step.session();
    mark<Mark::kFastPath>();
    AGENTGPU_ASSERT(session.is_named(key_of(input), step.space) && step.sender->handle == session.owner);
    step.outcome = progress.outcome;
    session.history += progress.moves + 1;
    Transition<Team>(shard_).record_seq(session, input);
    return DecisionWriter<Team>(shard_, *step.sender).write_applied(session, progress.state, tag_of(input));
  }

  [[gnu::noinline, gnu::flatten]] LaneSet remain(const Strip& strip, LaneSet lanes,
                                                 RuleProgress progress) const {
    const StateEntry state = shard_.tables.states[progress.state];  // A copy, which no store can change.
    return finish_each(strip, lanes, [&](Step& step, Frame<kStripMax> /*frame*/) {
      Session& session = step.session();
      if (call_of(*step.input) != 0) {
        if (session.pending == 1) return false;
        mark_answered(session, state, step.input->index);
      }
      conclude(step, progress);
      return true;
    });
  }

  template <uint32_t Args, bool Calls>
  [[gnu::noinline, gnu::flatten]] LaneSet enter(const Strip& strip, LaneSet lanes,
                                                RuleProgress progress) const {
    const StateEntry state = shard_.tables.states[progress.state];
    const int64_t now_ns = shard_.state->now_ns;
    return finish_each(strip, lanes, [&](Step& step, Frame<kStripMax> frame) {
      Session& session = step.session();
      const auto count = static_cast<uint64_t>(frame[bytecode::kPending]);
      if (Calls ? count - 1 >= 64 || session.call == limits::kCalls : count != 0) return false;
      uint64_t wide_bits = 0;
      for (uint32_t i = 0; i != Args; ++i)
        wide_bits |= static_cast<uint64_t>(frame[bytecode::kFirstArg + i]) + (uint64_t{1} << 31);
      if (wide_bits >> 32 != 0) return false;

      const int64_t covered_ns = arithmetic::min(session.timeout_ns, session.deadline_ns);
      const CallShape shape{static_cast<uint16_t>(count), Args, false};
      enter_state<Team>(session, progress.state, state, frame, shape, now_ns);
      // The sender is the owner, and gets the call in this very decision.
      session.clear(Session::kUnseen);
      session.set(Calls ? Session::kDelivered : 0);
      const int64_t due_ns = arithmetic::min(session.timeout_ns, session.deadline_ns);
      TimerTree<Team>(shard_).update(step.ref, covered_ns, due_ns);

      shm::DecisionHead& head =
          conclude(step, RuleProgress{progress.state, 0, Outcome::kEntered, progress.moves});
      if constexpr (Calls) {
        head.call = session.call;
        head.flags = shm::decision_flag::kCall;
        head.count = static_cast<uint16_t>(count);
        head.value_count = Args;
        for (uint32_t i = 0; i != Args; ++i)
          head.narrow[i] = static_cast<int32_t>(frame[bytecode::kFirstArg + i]);
      }
      return true;
    });
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device

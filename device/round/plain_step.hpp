// The commonest step: an event from the session's owner, where the session is on no list or queue and the
// decision fits one slot. Any other step is left as it was, for `Transition` and `Publisher`.
#pragma once

#include "device/round/decision_writer.hpp"
#include "device/round/transition.hpp"

namespace agentgpu::device {

template <typename Team>
class PlainStep {
 public:
  AGENTGPU_LANE explicit PlainStep(const Shard& shard) : shard_(shard) {}

  // For a step that has a route. Fills its frame, whose fields must be 0, unless it is no plain step.
  template <typename AnyFrame>
  [[nodiscard]] AGENTGPU_LANE bool begin(const Step& step, AnyFrame& frame) {
    if (step.kind != Step::Kind::kEvent || step.follow_ups != 0) [[unlikely]]
      return false;
    if constexpr (!TakesStrips<Team>) header_ = Team::load(step.session());
    const Session& session = parts_of(step).header;
    if (session.is(Session::kOwesNotice | Session::kQueued | Session::kShares) ||
        step.sender->handle != session.owner || step.sender->queue != 0) [[unlikely]]
      return false;
    return Transition<Team>(shard_).begin_plainly(step, parts_of(step), frame);
  }

  // After the rules of a step that `begin` took. If it returns false, it has changed nothing. Of
  // `state`, where they ended, it reads only the shape of the record and the call.
  template <typename AnyFrame>
  [[nodiscard]] AGENTGPU_LANE bool finish(Step& step, AnyFrame& frame, RuleProgress progress,
                                          const StateEntry& state) {
    Call call{};
    if (state.has_report) return false;
    if (progress.outcome == Outcome::kRemained) {
      if (!remain(step, state)) [[unlikely]]
        return false;
    } else if (progress.outcome != Outcome::kEntered || !enter(step, state, frame, call)) [[unlikely]] {
      return false;
    }

    mark<Mark::kPlainStep>();
    const shm::InputSlot& input = *step.input;
    Session& session = parts_of(step).header;
    AGENTGPU_ASSERT(session.is_named(key_of(input), step.space) && step.sender->handle == session.owner);
    step.outcome = progress.outcome;
    session.state = progress.state;
    session.history += progress.moves + 1;
    Transition<Team>(shard_).record_seq(session, input);
    if constexpr (!TakesStrips<Team>) {
      Team::template store<offsetof(Session, state), offsetof(Session, opened_ns)>(step.session(), header_);
      header_.key = key_of(input);  // It is the same, and then needs no load.
    }
    DecisionWriter<Team>(shard_, *step.sender, true)
        .write_applied(session, progress.state, tag_of(input), call);
    Team::count(shard_.state->totals[static_cast<uint32_t>(shm::Status::kApplied)], 1);
    return true;
  }

  // After `begin` has taken the step.
  [[nodiscard]] AGENTGPU_LANE const Session& header(const Step& step) { return parts_of(step).header; }

 private:
  using Call = DecisionWriter<Team>::NarrowCall;
  static constexpr uint32_t kArgsMax = shm::DecisionHead::kNarrowValues;
  static constexpr uint64_t kCopiesMax = 64;  // One word says which are answered.

  AGENTGPU_LANE SessionParts parts_of(const Step& step) {
    return {TakesStrips<Team> ? step.session() : header_, step.session()};
  }

  AGENTGPU_LANE bool remain(const Step& step, const StateEntry& state) {
    if (call_of(*step.input) == 0) return true;
    const SessionParts session = parts_of(step);
    if (session.header.pending == 1) [[unlikely]]
      return false;  // The last answer may restart the timeout.
    mark_answered(session, state, step.input->index);
    return true;
  }

  template <typename AnyFrame>
  AGENTGPU_LANE bool enter(const Step& step, const StateEntry& entry, AnyFrame& frame, Call& call) {
    const StateEntry state = entry;  // A copy, which no store can change.
    Session& session = parts_of(step).header;
    const auto count = static_cast<uint64_t>(frame[bytecode::kPending]);
    if (state.is_final || state.queue != 0 || state.arg_count > kArgsMax || count > kCopiesMax ||
        session.call == limits::kCalls) [[unlikely]]
      return false;

    uint64_t wide_bits = 0;
    AGENTGPU_UNROLL
    for (uint32_t i = 0; i < kArgsMax; ++i) {
      if (i == state.arg_count) break;
      wide_bits |= static_cast<uint64_t>(frame[bytecode::kFirstArg + i]) + (uint64_t{1} << 31);
      call.args[i] = static_cast<int32_t>(frame[bytecode::kFirstArg + i]);
    }
    if (wide_bits >> 32 != 0) [[unlikely]]
      return false;

    const int64_t covered_ns = arithmetic::min(session.timeout_ns, session.deadline_ns);
    const auto copies = static_cast<uint16_t>(count);
    enter_state<Team, kArgsMax>(parts_of(step), state, frame, copies, shard_.state->now_ns);
    // The sender is the owner, and gets the call in this very decision.
    session.clear(Session::kWideArgs | Session::kUnseen | Session::kDelivered | Session::kIdle);
    session.set(copies > 0 ? Session::kDelivered : 0);
    TimerTree<Team>(shard_).update(step.ref, covered_ns,
                                   arithmetic::min(session.timeout_ns, session.deadline_ns));
    call.number = copies > 0 ? session.call : 0;
    call.copies = copies;
    call.arg_count = copies > 0 ? state.arg_count : 0;
    return true;
  }

  const Shard& shard_;
  // On a GPU each access to a record costs as much as a wide one, so a lane works on a copy of the header.
  Session header_{};
};

}  // namespace agentgpu::device

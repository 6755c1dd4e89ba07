// The last phase of a round, and who is told of each step. The sender always is, in room that admission
// reserved. The owner is told if its ring has spare room. Otherwise the session owes it a notice, and nobody
// waits.
#pragma once

#include "device/observe/orphans.hpp"
#include "device/round/decision_writer.hpp"
#include "device/sessions/session_lists.hpp"
#include "device/sessions/timer_tree.hpp"

namespace agentgpu::device {

template <typename Team>
class Publisher {
 public:
  AGENTGPU_LANE explicit Publisher(const Shard& shard) : shard_(shard), state_(*shard.state) {}

  // Before a step whose session owes a notice: an owner hears what it has missed before its next decision.
  AGENTGPU_LANE void catch_up(Step& step) const {
    Session& session = step.session();
    if (step.kind == Step::Kind::kTimer || step.sender->handle != session.owner) return;
    send_notice(session, step.ref);
    step.follow_ups |= Step::kRelist;
  }

  AGENTGPU_LANE void publish(Step& step, const shm::InputSlot& input) const {
    if (step.kind == Step::Kind::kTimer) {
      if (step.status != shm::Status::kTimer) return;  // No rule matched.
      tell_owner(step);
      if (step.session().is(Session::kShares)) step.follow_ups |= Step::kSerial;
    } else {
      answer(step, input);
    }
    Team::count(state_.totals[static_cast<uint32_t>(step.status)], 1);
    if (step.follow_ups != 0) list_follow_ups(step);
  }

  // Sends up to `most` of the notices that a port is owed, oldest first.
  AGENTGPU_LANE void send_owed(uint32_t port, uint32_t most) const {
    const SessionLists<Team> lists(shard_);
    for (uint32_t i = 0; i < most && lists.first(port) != kNoRef && take_spare_room(shard_.ports[port]);
         ++i) {
      const Ref ref = lists.first(port);
      Session& session = session_at(shard_, ref);
      lists.remove(ref);
      send_notice(session, ref);
      ChangeLogWriter<Team>(shard_).note_image(ref);
      if (session.is(Session::kFinal)) lists.defer_update(ref);
    }
  }

  // One release store for each ring that got anything in this round.
  AGENTGPU_LANE void publish_indexes(Team& team) const {
    team.each(state_.pending_port_count, [&](uint32_t i) {
      const uint32_t number = shard_.scratch->pending_ports[i];
      Port& port = shard_.ports[number];
      AGENTGPU_ASSERT(port.is_pending && port.span <= limits::kInputSlots);
      AGENTGPU_ASSERT(port.decision_tail - port.decision_head <= limits::kDecisionSlots);
      port.is_pending = false;
      if constexpr (TakesStrips<Team>) IdlePorts<Team>(shard_).mark_active(port);
      port.published_tail = port.decision_tail;
      // The head pairs with the acquire in `Rings::has_room`: our copy is made before the client
      // overwrites. The tail pairs with that in `Channel::poll`. The barrier before this section makes it
      // cover the slots that other lanes wrote.
      //
      // Behind a waiting event, one round can free a whole ring. A client that saw its last decision before
      // that room would wait for ever.
      Team::release_both(port.outbox->inputs.head, port.freed_head(), port.outbox->decisions.tail,
                         port.decision_tail, lets_events_wait(shard_));
      Team::poke(shard_.control->news[number], port.decision_tail);
      Team::set(state_.made_progress, 1U);
    });
  }

 private:
  AGENTGPU_LANE void list_follow_ups(const Step& step) const {
    if ((step.follow_ups & Step::kRelist) != 0) SessionLists<Team>(shard_).defer_update(step.ref);
    if ((step.follow_ups & Step::kSerial) == 0) return;
    next_in<Team>(shard_.scratch->serial_steps, state_.serial_step_count) =
        static_cast<uint16_t>(shard_.scratch->steps.index_of(step));
  }

  AGENTGPU_LANE void answer(Step& step, const shm::InputSlot& input) const {
    namespace flag = shm::decision_flag;
    Port& sender = *step.sender;
    const DecisionWriter<Team> writer(shard_, sender, true);
    if (sender.queue != 0) step.follow_ups |= Step::kSerial;  // It may free one of the worker's places.
    if (step.status == shm::Status::kRefused) return writer.write_bare(step, input, 0);
    if (step.ref == kNoRef) return;  // `Wave::run_serial_steps` answers it.
    Session& session = step.session();
    const bool applied = step.status == shm::Status::kApplied;
    if (applied && session.is(Session::kShares)) step.follow_ups |= Step::kSerial;
    if (applied && step.kind == Step::Kind::kClose) return close(step, input, writer);

    uint32_t flags = 0;
    if (step.outcome >= Outcome::kEntered) {
      flags = show(session, sender.handle == session.owner);
    } else if (step.outcome == Outcome::kRemained) {
      flags = show_report(session);
    } else if (applied && step.kind == Step::Kind::kResume) {
      flags = with_open_indexes(resume(step, input));
    } else if (applied && step.kind == Step::Kind::kInspect) {
      flags = with_open_indexes(show(session, false) & ~flag::kElsewhere) | flag::kInspection;
    } else if (applied && step.kind == Step::Kind::kDisown) {
      disown(session, call_of(input));
    } else if (applied && step.kind == Step::Kind::kIdle) {
      session.clear(Session::kIdle);
      if (session.pending > 0 && session.call == call_of(input)) session.set(Session::kIdle);
    }
    writer.write(session, step.status, tag_of(input), flags);
    if (step.outcome >= Outcome::kRemained && sender.handle != session.owner) tell_owner(step);
  }

  AGENTGPU_LANE void close(Step& step, const shm::InputSlot& input,
                           const DecisionWriter<Team>& writer) const {
    Session& session = step.session();
    writer.write_bare(step, input, session.run);
    if (session.is(Session::kTellsClose) && step.sender->handle != session.owner) tell_close(session);
    step.follow_ups &= ~Step::kRelist;
    if (session.is(Session::kLinked)) step.follow_ups |= Step::kRelist;
    if (session.is(Session::kQueued)) step.follow_ups |= Step::kSerial;
    SessionTable<Team>(shard_).erase(step.hash, step.ref);
  }

  AGENTGPU_RARE uint32_t resume(Step& step, const shm::InputSlot& input) const {
    Session& session = step.session();
    if (session.is(Session::kOwesNotice)) step.follow_ups |= Step::kRelist;
    session.clear(Session::kOwesNotice | Session::kTellsClose | Session::kIdle);
    session.set(wants_close_notice(input) ? Session::kTellsClose : 0);
    session.owner = step.sender->handle;
    extras_of(shard_, session).owner_tag = tag_of(input);
    return show_later(session, step.ref);
  }

  // The owner has just been sent any notice that it was owed.
  AGENTGPU_RARE void disown(Session& session, uint32_t first_unstarted_call) const {
    if (first_unstarted_call != 0 && session.call >= first_unstarted_call) session.clear(Session::kDelivered);
    session.owner = 0;
    Orphans<Team>(shard_).note_orphaning();
  }

  static constexpr uint32_t with_open_indexes(uint32_t flags) {
    return flags | ((flags & shm::decision_flag::kCall) != 0 ? shm::decision_flag::kOpenIndexes : 0);
  }

  // The flags that show the result, the awaited call or the report. Notes that the owner has been sent it.
  AGENTGPU_LANE uint32_t show(Session& session, bool to_owner) const {
    namespace flag = shm::decision_flag;
    if (to_owner) session.clear(Session::kUnseen);
    if (session.is(Session::kFinal)) return flag::kResult;
    if (session.pending == 0) return show_report(session);
    if (!to_owner || shard_.tables.states[session.state].queue != 0) return flag::kCall | flag::kElsewhere;
    const uint32_t again = session.is(Session::kDelivered) ? flag::kRedelivered : 0;
    session.set(Session::kDelivered);
    return flag::kCall | again;
  }

  [[nodiscard]] AGENTGPU_LANE uint32_t show_report(const Session& session) const {
    return shard_.tables.states[session.state].has_report ? shm::decision_flag::kReport : 0;
  }

  // `show` for the owner, when time may have passed since the call was issued. Lanes may arm side by side
  // in any section but those of `TimerTree::collect`.
  AGENTGPU_LANE uint32_t show_later(Session& session, Ref ref) const {
    const StateEntry& state = shard_.tables.states[session.state];
    if (state.times_delivery && session.pending > 0) {
      const int64_t old_ns = session.due_ns();
      restart_timeout(session, state, state_.now_ns);
      Census<Team>(shard_).count_timer(old_ns, session.due_ns());
      TimerTree<Team>(shard_).arm(ref, session.due_ns());
    }
    return show(session, true);
  }

  AGENTGPU_RARE void tell_owner(Step& step) const {
    Session& session = step.session();
    if (is_orphan(shard_, session)) Orphans<Team>(shard_).note_orphaning();
    if (!is_served(shard_, session.owner)) return;
    session.clear(Session::kNoticeOfTimer);
    if (step.kind == Step::Kind::kTimer) session.set(Session::kNoticeOfTimer);
    if (session.is(Session::kOwesNotice)) {
      step.follow_ups &= ~Step::kRelist;  // It keeps its place in the line, with newer news.
    } else if (take_spare_room(shard_.ports[port_of(session.owner)])) {
      send_notice(session, step.ref);
    } else {
      session.set(Session::kOwesNotice);
      step.follow_ups |= Step::kRelist;
      Team::count(state_.totals[shm::kPostponed], 1);
    }
  }

  // It can't wait, since the record that would owe it is about to go.
  AGENTGPU_RARE void tell_close(const Session& session) const {
    if (!is_served(shard_, session.owner)) return;
    const uint32_t number = port_of(session.owner);
    Port& owner = shard_.ports[number];
    const bool has_room = take_spare_room(owner, 1);
    if (!has_room && !Team::claim(shard_.scratch->overflows[number], 1)) return;
    DecisionWriter<Team>(shard_, owner)
        .write_close_notice(session, has_room ? 0 : shm::decision_flag::kOverflow);
    Team::count(state_.totals[shm::kNotices], 1);
  }

  static AGENTGPU_LANE bool take_spare_room(Port& port, int32_t slots = shm::kDecisionSlotsMax) {
    return Team::add(port.spare_slots, -slots) >= slots;
  }

  AGENTGPU_RARE void send_notice(Session& session, Ref ref) const {
    AGENTGPU_ASSERT(is_served(shard_, session.owner));
    uint32_t flags = session.is(Session::kUnseen) ? show_later(session, ref) : show_report(session);
    if (session.pending != session.count) flags = with_open_indexes(flags);
    session.clear(Session::kOwesNotice);
    const auto status = session.is(Session::kNoticeOfTimer) ? shm::Status::kTimer : shm::Status::kApplied;
    DecisionWriter<Team>(shard_, shard_.ports[port_of(session.owner)])
        .write(session, status, extras_of(shard_, session).owner_tag, flags | shm::decision_flag::kNotice);
    Team::count(state_.totals[shm::kNotices], 1);
  }

  const Shard& shard_;
  State& state_;
};

}  // namespace agentgpu::device

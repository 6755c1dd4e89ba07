// Tells the journal and the watches what each step did. With neither, it isn't called.
#pragma once

#include "device/observe/queries.hpp"
#include "device/round/transition.hpp"

namespace agentgpu::device {

template <typename Team>
class StepRecorder {
 public:
  using Frame = Transition<Team>::Frame;

  AGENTGPU_LANE explicit StepRecorder(const Shard& shard) : shard_(shard) {}

  // After the step is published. The record of a session that it closed can still be read.
  AGENTGPU_RARE void record(const Step& step, const shm::InputSlot& input, Frame frame) const {
    const shm::Cause cause = cause_of(step);
    if (cause == shm::Cause::kNone) return;
    if (shard_.log != nullptr)
      write_note(ChangeLogWriter<Team>(shard_).add_note(), step, input, frame, cause);
    for (uint32_t i = 0; i < shard_.state->watcher_count; ++i) {
      const uint32_t number = shard_.queries->watchers[i];
      Port& port = shard_.ports[number];
      if (port.space == step.space && port.handle != 0)
        show(shard_.queries->by_port[number], port, step, input, cause);
    }
  }

 private:
  static constexpr shm::Cause cause_of(const Step& step) {
    using enum shm::Cause;
    switch (step.kind) {
      case Step::Kind::kOpen: return step.outcome == Outcome::kAwaitsRecord ? kNone : kOpen;
      case Step::Kind::kEvent: return kEvent;
      case Step::Kind::kResume: return kResume;
      case Step::Kind::kClose: return kClose;
      case Step::Kind::kTimer:
        return step.route == 0 ? kNone : step.subject == bytecode::kDeadlineEvent ? kDeadline : kTimeout;
      default: return kNone;
    }
  }

  static constexpr bool ran_rules(const Step& step) { return step.outcome >= Outcome::kRemained; }

  static AGENTGPU_LANE uint32_t state_before(const Step& step) {
    if (step.ref == kNoRef || (step.kind == Step::Kind::kOpen && ran_rules(step))) return shm::kNoState;
    return step.state;
  }

  // A timer's slot has only a key.
  static AGENTGPU_LANE shm::StepFacts facts_of(const Step& step, const shm::InputSlot& input,
                                               shm::Cause cause) {
    const bool is_event = cause == shm::Cause::kEvent;
    return {.from_state = state_before(step),
            .answered_call = is_event ? call_of(input) : 0,
            .index = is_event ? input.index : uint16_t{0},
            .name = is_event || cause == shm::Cause::kOpen ? input.name : shm::Name{0},
            .subject = step.status == shm::Status::kRefused ? step.subject : shm::Name{0},
            .cause = cause,
            .reason = step.outcome >= Outcome::kEntered ? step.session().fault : step.reason};
  }

  AGENTGPU_LANE void write_note(Note& note, const Step& step, const shm::InputSlot& input, Frame frame,
                                shm::Cause cause) const {
    const Session* const session = step.ref != kNoRef ? &step.session() : nullptr;
    note.key = key_of(input);
    note.run = session != nullptr ? session->run : 0;
    note.facts = facts_of(step, input, cause);
    note.to_state = session != nullptr ? session->state : shm::kNoState;
    note.issued_call = step.outcome >= Outcome::kEntered && session->count > 0 ? session->call : 0;
    note.space = step.space;
    note.status = step.status;
    const uint32_t rule_count = note.rule_count =
        ran_rules(step) ? RuleProgress::from_word(frame[bytecode::kProgress]).moves + 1 : 0;
    for (uint32_t i = 0; i < rule_count && i < bytecode::kTrailRules; ++i)
      note.rules[i] = static_cast<uint16_t>(frame[bytecode::kFirstRule + i]);

    const bool has_fields = cause == shm::Cause::kEvent && step.status != shm::Status::kRefused;
    const uint32_t field_count = has_fields ? step.event->field_count : 0;
    note.field_count = static_cast<uint8_t>(field_count);
    for (uint32_t i = 0; i < field_count; ++i) note.fields[i] = frame[bytecode::kFirstField + i];
  }

  AGENTGPU_RARE void show(Query& query, Port& port, const Step& step, const shm::InputSlot& input,
                          shm::Cause cause) const {
    const Queries<Team> queries(shard_);
    if (Team::get(query.is_paused) != 0 || (query.key != shm::Key{} && query.key != key_of(input))) return;
    if (step.ref == kNoRef ? !queries.is_by_key_alone(query)
                           : !queries.matches(query, step.session(), state_before(step)))
      return;
    if (Team::add(port.spare_slots, -queries.kMatchSlots) < queries.kMatchSlots)
      return Team::set(query.is_paused, 1U);
    mark<Mark::kWatch>();
    shm::Observation observation =
        step.ref != kNoRef ? queries.observation_of(step.session()) : shm::Observation{};
    observation.host_ns = shard_.state->now_ns - shard_.clock_offset_ns;
    observation.gaps = query.gaps;
    observation.step = facts_of(step, input, cause);
    const DecisionWriter<Team> writer(shard_, port);
    if (step.ref == kNoRef) return writer.write_match(key_of(input), query.tag, observation);
    writer.write_match(step.session(), step.status, query.tag, values_shown(step), observation);
  }

  [[nodiscard]] AGENTGPU_LANE uint32_t values_shown(const Step& step) const {
    namespace flag = shm::decision_flag;
    if (!ran_rules(step)) return 0;
    const Session& session = step.session();
    if (session.is(Session::kFinal)) return flag::kResult;
    if (step.outcome >= Outcome::kEntered && session.count > 0) return flag::kCall;
    return shard_.tables.states[session.state].has_report ? flag::kReport : 0;
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device

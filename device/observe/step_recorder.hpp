// Tells the journal and the watches what each step did. With neither, it isn't called.
#pragma once

#include "device/observe/queries.hpp"
#include "device/round/transition.hpp"

namespace agentgpu::device {

template <typename Team>
class StepRecorder {
 public:
  AGENTGPU_LANE explicit StepRecorder(const Shard& shard) : shard_(shard) {}

  // Before a step's rules run.
  AGENTGPU_LANE void prepare(const Step& step) const { prepare(step, shard_.scratch->steps.index_of(step)); }

  // The same for a stand-in of the round's step `number`.
  AGENTGPU_LANE void prepare(const Step& step, uint32_t number) const {
    if (shard_.log == nullptr || step.kind == Step::Kind::kOpen) return;
    const int64_t* const vars = step.session().words();
    int64_t* const earlier = shard_.scratch->earlier_vars[number].data();
    const uint32_t count = shard_.tables.states[step.state].var_count;
    for (uint32_t i = 0; i < count; ++i) earlier[i] = vars[i];
  }

  // After the step is published. The record of a session that it closed can still be read.
  template <typename Frame>
  AGENTGPU_RARE void record(const Step& step, const shm::InputSlot& input, const Frame& frame) const {
    const shm::Cause cause = cause_of(step);
    if (shard_.log != nullptr) log(step, input, frame, cause);
    if (cause == shm::Cause::kNone) return;
    for (uint32_t i = 0; i < shard_.state->watcher_count; ++i) {
      const uint32_t number = shard_.queries->watchers[i];
      Port& port = shard_.ports[number];
      if (port.space == step.space && port.handle != 0)
        show(shard_.queries->by_port[number], port, step, input, cause);
    }
  }

 private:
  static AGENTGPU_LANE shm::Cause cause_of(const Step& step) {
    using enum shm::Cause;
    switch (step.kind) {
      case Step::Kind::kOpen: return step.outcome == Outcome::kAwaitsRecord ? kNone : kOpen;
      case Step::Kind::kEvent: return kEvent;
      case Step::Kind::kResume: return kResume;
      case Step::Kind::kClose: return kClose;
      case Step::Kind::kTimer:
        if (step.route == 0) return kNone;
        if (step.subject != bytecode::kDeadlineEvent) return kTimeout;
        return step.session().is(Session::kShares) ? kWake : kDeadline;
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

  template <typename Frame>
  AGENTGPU_LANE void log(const Step& step, const shm::InputSlot& input, const Frame& frame,
                         shm::Cause cause) const {
    if (needs_image(step)) ChangeLogWriter<Team>(shard_).note_image(step.ref, step.kind == Step::Kind::kOpen);
    if (ran_rules(step) && step.kind != Step::Kind::kOpen) return write_change(step, input, frame, cause);
    if (cause != shm::Cause::kNone) write_note(step, input, frame, cause);
  }

  // Whether the step has altered its session in a way that a `Change` can't tell. A timer is spent even if no
  // rule matches. A relisting, which may alter the session again, is still to come.
  static AGENTGPU_LANE bool needs_image(const Step& step) {
    if ((step.follow_ups & Step::kRelist) != 0) return true;
    if (!ran_rules(step)) {
      using enum Step::Kind;
      const bool is_about_owner = step.kind == kResume || step.kind == kDisown || step.kind == kIdle;
      return step.kind == kTimer || (is_about_owner && step.status == shm::Status::kApplied);
    }
    return step.kind == Step::Kind::kOpen || step.session().is(Session::kFinal) ||
           (step.kind == Step::Kind::kTimer && step.subject == bytecode::kDeadlineEvent);
  }

  struct Differences {
    uint64_t bits;
    uint32_t count;
  };

  // Of up to 64 words.
  static AGENTGPU_LANE Differences compare(const int64_t* now, const int64_t* earlier, uint32_t words) {
    Differences found{};
    for (uint32_t i = words; i-- > 0;) {
      const uint32_t differs = now[i] != earlier[i] ? 1 : 0;
      found = {2 * found.bits + differs, found.count + differs};
    }
    return found;
  }

  static AGENTGPU_LANE int64_t* copy_chosen(const int64_t* words, uint64_t bits, int64_t* out) {
    for (; bits != 0; bits &= bits - 1) *out++ = words[Team::lowest_bit(bits)];
    return out;
  }

  template <typename Frame>
  static AGENTGPU_LANE uint32_t rules_run(const Frame& frame) {
    return RuleProgress::from_word(frame[bytecode::kProgress]).moves + 1;
  }

  template <typename Frame>
  static AGENTGPU_LANE RuleRanks ranks_of(const Frame& frame, uint32_t rule_count) {
    RuleRanks ranks{};
    for (uint32_t i = 0; i < bytecode::kTrailRules && i < rule_count; ++i) {
      const uint64_t bits = static_cast<uint64_t>(frame[bytecode::kFirstRule + i])
                            << 16 * (i % RuleRanks::kPerWord);
      ranks.first |= i < RuleRanks::kPerWord ? bits : 0;
      ranks.second |= i < RuleRanks::kPerWord ? 0 : bits;
    }
    return ranks;
  }

  template <typename Frame>
  AGENTGPU_LANE void write_change(const Step& step, const shm::InputSlot& input, const Frame& frame,
                                  shm::Cause cause) const {
    Session& session = step.session();
    const StateEntry& state = shard_.tables.states[session.state];
    const int64_t* const words = session.words();
    const int64_t* const earlier = shard_.scratch->earlier_vars[shard_.scratch->steps.index_of(step)].data();
    const uint32_t var_count = state.var_count;
    const Differences low = compare(words, earlier, arithmetic::min(var_count, 64U));
    const Differences high =
        var_count > 64 ? compare(words + 64, earlier + 64, var_count - 64) : Differences{};

    const bool is_event = cause == shm::Cause::kEvent;
    const bool brings_seq = is_event && has_seq(input);
    const uint32_t rule_count = rules_run(frame);
    const uint32_t field_count = is_event ? step.event->field_count : 0;
    const uint32_t word_count = words_in_use(state, session.count) - var_count;
    const uint32_t value_count = field_count + low.count + high.count + word_count;
    Change& change = ChangeLogWriter<Team>(shard_).add_change(value_count);
    change = {.shape = {.ranks = ranks_of(frame, rule_count),
                        .low_vars = low.bits,
                        .high_vars = static_cast<uint32_t>(high.bits),
                        .from_state = step.state,
                        .to_state = session.state,
                        .name = is_event ? input.name : shm::Name{0},
                        .flags = session.flags,
                        .cause = cause,
                        .reason = session.fault,
                        .enters = step.outcome >= Outcome::kEntered,
                        .answers = is_event && call_of(input) != 0,
                        .has_seq = brings_seq,
                        .rule_count = static_cast<uint8_t>(rule_count),
                        .field_count = static_cast<uint8_t>(field_count),
                        .word_count = static_cast<uint8_t>(word_count)},
              .run = session.run,
              .timeout_ns = session.timeout_ns,
              .seq = brings_seq ? seq_of(input) : 0,
              .follows = session.history - rule_count,
              .call = session.call,
              .count = session.count,
              .pending = session.pending,
              .index = is_event ? input.index : uint16_t{0},
              .value_count = static_cast<uint16_t>(value_count)};

    auto* out = reinterpret_cast<int64_t*>(&change + 1);
    for (uint32_t i = 0; i < field_count; ++i) *out++ = frame[bytecode::kFirstField + i];
    out = copy_chosen(words, low.bits, out);
    if (high.bits != 0) out = copy_chosen(words + 64, high.bits, out);
    for (uint32_t i = 0; i < word_count; ++i) out[i] = words[var_count + i];
  }

  template <typename Frame>
  AGENTGPU_RARE void write_note(const Step& step, const shm::InputSlot& input, const Frame& frame,
                                shm::Cause cause) const {
    Note& note = ChangeLogWriter<Team>(shard_).add_note();
    const Session* const session = step.ref != kNoRef ? &step.session() : nullptr;
    note.key = key_of(input);
    note.run = session != nullptr ? session->run : 0;
    note.facts = facts_of(step, input, cause);
    note.to_state = session != nullptr ? session->state : shm::kNoState;
    note.issued_call = step.outcome >= Outcome::kEntered && session->count > 0 ? session->call : 0;
    note.space = step.space;
    note.status = step.status;
    const uint32_t rule_count = ran_rules(step) ? rules_run(frame) : 0;
    note.rule_count = static_cast<uint8_t>(rule_count);
    note.ranks = ranks_of(frame, rule_count);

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

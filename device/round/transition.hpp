// What a step means, apart from its rules: the checks before they run, and the bookkeeping after.
// A wave has one step for a session, so each function here has its session to itself.
#pragma once

#include "device/round/enter_state.hpp"
#include "device/round/input.hpp"

namespace agentgpu::device {

template <typename Team>
class Transition {
 public:
  using Frame = device::Frame<kFrameStride<Team>>;

  AGENTGPU_LANE explicit Transition(const Shard& shard) : shard_(shard), tables_(shard.tables) {}

  // Gives the step a route, or its final status. It changes no session, except to spend a timer.
  AGENTGPU_LANE void route(Step& step, const shm::InputSlot& input) const {
    if (step.kind == Step::Kind::kEvent && step.ref != kNoRef) [[likely]]
      return route_event(tables_, step, input);
    if (step.kind == Step::Kind::kOpen) return check_open(step, input);
    if (step.ref == kNoRef) return check_sessionless(step, input);
    if (step.kind == Step::Kind::kTimer) return fire_timer(step);
    if (step.kind == Step::Kind::kResume && (input.flags & shm::input_flag::kOwnerless) != 0) {
      const uint32_t owner = step.session().owner;
      if (is_served(shard_, owner) && owner != step.sender->handle) step.status = shm::Status::kIgnored;
    }
    if ((step.kind == Step::Kind::kDisown || step.kind == Step::Kind::kIdle) &&
        step.session().owner != step.sender->handle)
      step.status = shm::Status::kIgnored;
    if (has_run(input) && run_of(input) != step.session().run) step.status = shm::Status::kStale;
  }

  // Tells ahead of `begin` whether an event will run its route's rules. If not, it loses the route.
  AGENTGPU_LANE void screen(Step& step, const shm::InputSlot& input) const {
    if (step.outcome == Outcome::kNoMatch && !accept(step, input, [](uint32_t, int64_t) {})) step.route = 0;
  }

  static AGENTGPU_LANE void route_event(const TablesView& tables, Step& step, const shm::InputSlot& input) {
    const StateEntry& state = tables.states[step.state];
    step.event = &find_event(tables, state, input.name);
    if (step.event->name == 0) return refuse(step, shm::Reason::kUnknownEvent, input.name);
    set_route(step, tables.dispatch[state.first_route + step.event->number]);
  }

  // Fills the step's frame, whose fields must be 0, and returns whether it has rules to run. An event is
  // checked only here, in its cohort, where the branches all go one way and its whole record is at hand.
  AGENTGPU_LANE bool begin(Step& step, const shm::InputSlot& input, Frame frame) const {
    if (step.outcome != Outcome::kNoMatch) return false;
    const bool is_event = step.kind == Step::Kind::kEvent;
    if (is_event && !accept(step, input, FieldsOf<Frame>{frame})) {
      step.outcome = Outcome::kNotRun;
      return false;
    }
    if (!is_event) frame[bytecode::kDeadlineMs] = kNever;
    fill_frame(frame, step.session(), input, is_event && call_of(input) != 0);
    frame[bytecode::kProgress] = RuleProgress::before(step.state, step.route).to_word();
    return step.route != 0;
  }

  // The same for a routed event, if nothing about it is unusual. If it returns false, `begin` is still due.
  template <typename AnyFrame>
  AGENTGPU_LANE bool begin_plainly(const Step& step, SessionParts session, AnyFrame& frame) const {
    const shm::InputSlot& input = *step.input;
    if (judge(session, input) != shm::Status::kApplied ||
        !read_plain_fields(input, *step.event, FieldsOf<AnyFrame>{frame})) [[unlikely]]
      return false;
    fill_frame(frame, session.header, input, call_of(input) != 0);
    return true;
  }

  AGENTGPU_LANE void record_seq(Session& session, const shm::InputSlot& input) const {
    if (!has_seq(input)) return;
    extras_of(shard_, session).seq = seq_of(input);
    session.set(Session::kHasSeq);
  }

  // For a checked open that the table has no room for.
  AGENTGPU_LANE void turn_away(Step& step) const {
    Team::add(shard_.usage[step.space].sessions, ~0U);
    refuse(step, shm::Reason::kTableFull);
  }

  // For one that it has. The next section is to share its settings.
  AGENTGPU_LANE void create(Step& step, const shm::InputSlot& input, uint64_t run, uint32_t owner) const {
    const VersionEntry& version = newest_version(step, input);
    step.ref = SessionTable<Team>(shard_).create(step.hash, pool_for(version.session_words));
    TimerTree<Team>(shard_).prefetch_leaf(step.ref);
    Session& session = *(step.record = &session_at(shard_, step.ref));
    session = {};
    session.key = key_of(input);
    session.space = step.space;
    session.run = run;
    session.opened_ns = shard_.state->now_ns;
    session.timeout_ns = session.deadline_ns = kNever;
    session.state = step.state = version.first_state;
    session.owner = owner;
    session.ref = step.ref;
    session.settings = SharedSettings<Team>(shard_).create(version.setting_count);
    session.set(Session::kLive | ((input.flags & shm::input_flag::kKeep) != 0 ? Session::kKeep : 0) |
                (wants_close_notice(input) ? Session::kTellsClose : 0) |
                (version.role != Role::kNone && shm::is_shared(session.key) ? Session::kShares : 0));
    Census<Team>(shard_).count_open(session);

    int64_t* const vars = session.words();
    int64_t* const settings = settings_of(shard_.pools, session);
    const int64_t* const first_values = tables_.first_values + version.first_var;
    for (uint32_t i = 0; i < version.var_count; ++i) vars[i] = first_values[i];
    for (uint32_t i = 0; i < version.setting_count; ++i) settings[i] = first_values[version.var_count + i];
    ValueReader reader(input);
    for (uint32_t i = 0; i < input.value_count; ++i) {
      const auto [name, value] = reader.next();
      const VarEntry var = tables_.vars[version.first_var + var_number(version, name)];
      (var.is_setting ? settings : vars)[var.word] = value;
    }
    SessionExtras& extras = extras_at(shard_, step.ref);
    extras.seq = 0;
    extras.owner_tag = tag_of(input);
    KeyTexts<Team>(shard_).store(extras.key_text, input.index, [&](uint32_t i) { return reader.text_at(i); });
    set_route(step, version.open);
  }

  static AGENTGPU_LANE void refuse(Step& step, shm::Reason reason, shm::Name subject = 0) {
    step.status = shm::Status::kRefused;
    step.reason = reason;
    step.subject = subject;
  }

  // Makes what the rules decided the session's state.
  AGENTGPU_LANE void apply(Step& step, const shm::InputSlot& input, Frame frame) const {
    Session& session = step.session();
    AGENTGPU_ASSERT(session.is_named(key_of(input), step.space) && session.state == step.state);
    const auto progress = RuleProgress::from_word(frame[bytecode::kProgress]);
    step.outcome = progress.outcome;
    // The tree covers the earlier due time, unless it has just handed that timer out.
    const int64_t covered_ns = step.kind == Step::Kind::kTimer ? kNever : session.due_ns();
    if (progress.outcome == Outcome::kNoMatch) {
      step.status = shm::Status::kIgnored;
    } else {
      session.history += progress.moves + 1;
      if (step.kind == Step::Kind::kEvent) record_event(step, input);
      if (step.kind == Step::Kind::kOpen)
        session.deadline_ns = due_after(session.opened_ns, frame[bytecode::kDeadlineMs]);
      if (progress.outcome != Outcome::kRemained) {
        enter(step, progress.state, frame);
      } else if (const StateEntry& state = tables_.states[session.state]; state.has_report) {
        store_args<limits::kArgs>(session, state, frame);
        measure_args(session, state);
      }
    }
    TimerTree<Team>(shard_).update(step.ref, covered_ns, session.due_ns());
  }

 private:
  template <typename AnyFrame>
  struct FieldsOf {
    AGENTGPU_LANE void operator()(uint32_t i, int64_t value) const {
      frame[bytecode::kFirstField + i] = value;
    }
    AnyFrame& frame;
  };

  template <typename AnyFrame>
  AGENTGPU_LANE void fill_frame(AnyFrame& frame, const Session& session, const shm::InputSlot& input,
                                bool answers) const {
    frame[bytecode::kPending] = session.pending - int64_t{answers};
    frame[bytecode::kIndex] = answers ? input.index : 0;
    frame[bytecode::kAge] = (shard_.state->now_ns - session.opened_ns) / kNsPerMs;
  }

  // Until its rules say otherwise, none of them has matched.
  static AGENTGPU_LANE void set_route(Step& step, Route route) {
    step.route = route;
    step.outcome = Outcome::kNoMatch;
  }

  [[nodiscard]] AGENTGPU_LANE const VersionEntry& newest_version(const Step& step,
                                                                 const shm::InputSlot& input) const {
    return tables_.versions[named(step, input).newest - 1];
  }

  [[nodiscard]] AGENTGPU_LANE NameEntry named(const Step& step, const shm::InputSlot& input) const {
    return input.name < limits::kNames ? tables_.names[name_index(step.space, input.name)] : NameEntry{};
  }

  AGENTGPU_RARE void check_sessionless(Step& step, const shm::InputSlot& input) const {
    if (step.kind == Step::Kind::kMalformed) return refuse(step, shm::Reason::kMalformed);
    if (step.kind == Step::Kind::kServe) {
      const Queue queue = named(step, input).queue;
      const Queue served = step.sender->queue;
      if (queue == 0) return refuse(step, shm::Reason::kUnknownQueue, input.name);
      if (served != 0 && served != queue) return refuse(step, shm::Reason::kOtherQueue, input.name);
    } else if (step.kind != Step::Kind::kList && step.kind != Step::Kind::kWatch) {
      return refuse(step, shm::Reason::kNoSession);
    }
    step.follow_ups |= Step::kSerial;
  }

  // `declared_count()` if there is none of that name.
  [[nodiscard]] AGENTGPU_LANE uint32_t var_number(const VersionEntry& version, shm::Name name) const {
    for (uint32_t at = name;; ++at) {
      const uint32_t i = version.var_index[at % version.var_index.size()];
      if (i == version.declared_count() || tables_.vars[version.first_var + i].name == name) return i;
    }
  }

  static AGENTGPU_LANE void refuse_value(Step& step, const ValueReader& reader, shm::Reason unknown,
                                         shm::Name name) {
    refuse(step, reader.overran() ? shm::Reason::kMalformed : unknown, name);
  }

  AGENTGPU_RARE void check_open(Step& step, const shm::InputSlot& input) const {
    if (named(step, input).newest == 0) {
      // A repeated open means the same after its program is unloaded.
      const bool repeats =
          step.ref != kNoRef && tables_.labels[session_at(shard_, step.ref).state].program == input.name;
      if (!repeats) return refuse(step, shm::Reason::kUnknownProgram, input.name);
      step.status = shm::Status::kDuplicate;
      return;
    }
    const VersionEntry& version = newest_version(step, input);
    ValueReader reader(input);
    for (uint32_t i = 0; i < input.value_count; ++i) {
      const shm::Name name = reader.next().name;
      if (var_number(version, name) == version.declared_count()) {
        return refuse_value(step, reader, shm::Reason::kUnknownVar, name);
      }
    }
    if (input.index > limits::kKeyBytes) return refuse(step, shm::Reason::kMalformed);
    for (uint32_t i = 0; i < input.index; i += 8) reader.text_at(i);
    if (reader.overran()) return refuse(step, shm::Reason::kMalformed);

    if (shm::shard_of(key_of(input), shard_.shards) != shard_.number)
      return refuse(step, shm::Reason::kMalformed);
    if (version.role == Role::kClaim && !shm::is_shared(key_of(input)))
      return refuse(step, shm::Reason::kNotShared);

    uint32_t& held = shard_.usage[step.space].sessions;
    if (step.ref != kNoRef) {
      step.status = shm::Status::kDuplicate;
    } else if (shard_.is_draining && (input.flags & shm::input_flag::kChild) == 0) {
      refuse(step, shm::Reason::kDraining);
    } else if (Team::add(held, 1U) >= tables_.spaces[step.space].sessions_max) {
      Team::add(held, ~0U);
      refuse(step, shm::Reason::kOverQuota);
    } else {
      step.outcome = Outcome::kAwaitsRecord;
      Team::add(shard_.state->open_count, 1U);
    }
  }

  // Its name is 0 if the version has no such event.
  static AGENTGPU_LANE const EventEntry& find_event(const TablesView& tables, const StateEntry& state,
                                                    shm::Name name) {
    for (uint32_t at = name;; ++at) {
      const EventEntry& event = tables.events[state.first_event + (at & state.event_mask)];
      if (event.name == name || event.name == 0) return event;
    }
  }

  // Gives an event its status, and `put` its fields. Returns whether it is to be applied.
  template <typename Put>
  AGENTGPU_LANE bool accept(Step& step, const shm::InputSlot& input, Put put) const {
    if (!read_plain_fields(input, *step.event, put) && !read_fields(step, input, put)) return false;
    const shm::Status status = judge(step.session(), input);
    if (status == shm::Status::kApplied) [[likely]]
      return true;
    step.status = status;
    if (status == shm::Status::kRefused) refuse(step, shm::Reason::kIndexOutOfRange);
    return false;
  }

  // Senders mostly keep the declared order, though they may leave fields out, and use one slot. False if not.
  template <typename Put>
  static AGENTGPU_LANE bool read_plain_fields(const shm::InputSlot& input, const EventEntry& event, Put put) {
    uint32_t left = input.value_count;
    if (left == 0) return true;
    const uint64_t* word = input.words.data() + first_value_word(input);
    bool is_read = false;  // As the second of a pair.
    AGENTGPU_UNROLL
    for (uint32_t i = 0; i < limits::kFields; ++i) {
      if (!is_read) {
        if (word == input.words.data() + shm::InputSlot::kWords) [[unlikely]]
          return false;
        if (static_cast<shm::Name>(*word) == event.fields[i]) {
          put(i, shm::plain_value(*word).value);
        } else if (i + 1 < limits::kFields && left > 1 &&
                   shm::is_pair_of(*word, event.fields[i], event.fields[i + 1])) {
          put(i, shm::first_of_pair(*word).value);
          put(i + 1, shm::second_of_pair(*word).value);
          is_read = true;
        } else {
          continue;
        }
        ++word;
      } else {
        is_read = false;
      }
      if (--left == 0) return i < event.field_count;  // Past the last field, name 0 would match.
    }
    return false;
  }

  template <typename Put>
  static AGENTGPU_RARE bool read_fields(Step& step, const shm::InputSlot& input, Put put) {
    const EventEntry& event = *step.event;
    ValueReader reader(input);
    for (uint32_t i = 0; i < input.value_count; ++i) {
      const auto [name, value] = reader.next();
      uint32_t field = 0;
      while (field < event.field_count && event.fields[field] != name) ++field;
      if (field == event.field_count) {
        refuse_value(step, reader, shm::Reason::kUnknownField, name);
        return false;
      }
      put(field, value);
    }
    return true;
  }

  AGENTGPU_LANE shm::Status judge(SessionParts parts, const shm::InputSlot& input) const {
    using enum shm::Status;
    const Session& session = parts.header;
    if (has_seq(input) && session.is(Session::kHasSeq) && seq_of(input) <= extras_of(shard_, session).seq)
        [[unlikely]]
      return kDuplicate;
    if (session.is(Session::kFinal) || (has_run(input) && run_of(input) != session.run)) [[unlikely]]
      return kStale;
    if (call_of(input) == 0) return kApplied;
    if (session.count == 0 || call_of(input) != session.call) [[unlikely]]
      return kStale;
    if (input.index >= session.count) [[unlikely]]
      return kRefused;
    return is_answered(parts, tables_.states[session.state], input.index) ? kDuplicate : kApplied;
  }

  AGENTGPU_LANE void fire_timer(Step& step) const {
    Session& session = step.session();
    step.status = shm::Status::kTimer;
    Census<Team>(shard_).count_timer(session.due_ns(), kNever);  // `apply` counts what is left.
    set_route(step, spend_timer(step));
  }

  // Returns the rules that it runs.
  [[nodiscard]] AGENTGPU_LANE Route spend_timer(Step& step) const {
    Session& session = step.session();
    // An owed call that went out earlier in this round has started its timeout anew.
    if (session.due_ns() > shard_.state->now_ns) return 0;
    const StateEntry& state = tables_.states[session.state];
    const bool is_deadline = session.deadline_ns <= session.timeout_ns;
    (is_deadline ? session.deadline_ns : session.timeout_ns) = kNever;
    if (!is_deadline && is_timeout_void(shard_, session, state)) return 0;
    step.subject = is_deadline ? bytecode::kDeadlineEvent : bytecode::kTimeoutEvent;
    return tables_.dispatch[state.first_route + step.subject];
  }

  AGENTGPU_LANE void record_event(Step& step, const shm::InputSlot& input) const {
    Session& session = step.session();
    record_seq(session, input);
    if (step.outcome != Outcome::kRemained || call_of(input) == 0) return;
    const StateEntry& state = tables_.states[session.state];
    mark_answered(session, state, input.index);
    if (session.pending == 0 && state.times_delivery) restart_timeout(session, state, shard_.state->now_ns);
  }

  [[nodiscard]] AGENTGPU_LANE shm::Reason fault_of(const Step& step, int64_t count) const {
    if (step.outcome == Outcome::kFaulted) return shm::Reason::kTooManyMoves;
    if (count > limits::kCopies) return shm::Reason::kTooManyCopies;
    if (count > 0 && step.session().call == limits::kCalls) return shm::Reason::kTooManyCalls;
    return shm::Reason::kNone;
  }

  // For the state in which the step ends. A step that faulted enters its version's last state instead.
  AGENTGPU_LANE void enter(Step& step, uint32_t number, Frame frame) const {
    Session& session = step.session();
    auto count = static_cast<uint16_t>(frame[bytecode::kPending]);
    session.fault = fault_of(step, frame[bytecode::kPending]);
    if (session.fault != shm::Reason::kNone) [[unlikely]] {
      number = tables_.states[number].first_state + tables_.states[number].state_count - 1;
      count = 0;
    }
    const StateEntry& state = tables_.states[number];
    AGENTGPU_ASSERT(sizeof(Session) + 8 * words_in_use(state, count) <=
                    record_bytes(step.ref >> shard_.slot_bits));
    session.state = number;
    enter_state<Team, limits::kArgs>(session, state, frame, count, shard_.state->now_ns);
    measure_args(session, state);
    session.clear(Session::kDelivered | Session::kIdle);
    session.set(Session::kUnseen);
    if (state.is_final) {
      session.set(Session::kFinal);
      if (!session.is(Session::kKeep)) step.follow_ups |= Step::kRelist;  // It starts to age.
      Census<Team>(shard_).count_final(session);
    }
    if (state.queue != 0 || session.is(Session::kQueued)) step.follow_ups |= Step::kSerial;
  }

  const Shard& shard_;
  const TablesView& tables_;
};

}  // namespace agentgpu::device

#include "tests/oracle/input_generator.hpp"

#include <algorithm>

#include "tests/oracle/expression_generator.hpp"

namespace oracle {
namespace {

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
}

// The declared events that the session has a rule for, in the order of the rules.
std::vector<const Event*> awaited_events(const Session& session) {
  std::vector<const Event*> events;
  if (session.state->final) return events;
  for (const std::vector<Rule>* rules : {&session.state->rules, &session.program->rules}) {
    for (const Rule& rule : *rules) {
      if (const Event* event = find_named(session.program->events, rule.on)) events.push_back(event);
    }
  }
  return events;
}

}  // namespace

void InputGenerator::learn(const Program& program) {
  add_once(programs_, program.name);
  for (const NamedValue& declared : program.vars) add_once(value_names_, declared.name);
  for (const Event& event : program.events) {
    add_once(events_, event.name);
    for (const std::string& name : event.fields) add_once(value_names_, name);
  }
  for (const auto& built_ins : {settable_built_ins(program), kept_built_ins(program)}) {
    for (const NamedValue& built_in : built_ins) add_once(value_names_, built_in.name);
  }
  // These three exist, yet no client may send them.
  if (!kept_built_ins(program).empty()) add_once(events_, kWake);
  if (program.deadline) add_once(events_, kDeadline);
  for (const State& state : program.states) {
    if (state.timeout) add_once(events_, kTimeout);
  }
}

void InputGenerator::begin_batch(int noise_percent) {
  noise_percent_ = noise_percent;
  last_known_run_ = world_.last_run();
}

Input InputGenerator::next(const std::string& key) {
  const auto found = world_.sessions().find(key);
  Input input = found == world_.sessions().end() ? for_no_session() : for_session(found->second);
  input.session = key;
  input.tell_close = (input.kind == Kind::kOpen || input.kind == Kind::kResume) && rng_.percent(50);
  return input;
}

Input InputGenerator::open(const std::string& program) {
  Input input{.kind = Kind::kOpen, .name = program, .keep = rng_.percent(25)};
  const std::vector<NamedValue>& vars = world_.newest(input.name)->vars;
  size_t overrides = rng_.percent(3) ? vars.size() : rng_.one_of<size_t>({0, 0, 1, 2, 3, 6});
  if (is_gentle_ && rng_.percent(50)) overrides = vars.size() / 3;
  input.values = rng_.sample(vars, overrides);
  for (NamedValue& value : input.values) value.value = any_value();
  if (noise() && rng_.percent(60)) add_stray_value(input);
  // No program is named like an event.
  if (noise() && rng_.percent(40)) input.name = rng_.pick(events_);
  return input;
}

Input InputGenerator::for_no_session() {
  if (!noise()) return open();
  Input input{.kind = rng_.one_of({Kind::kEvent, Kind::kEvent, Kind::kResume, Kind::kClose})};
  if (input.kind == Kind::kEvent) input.name = rng_.pick(events_);
  if (rng_.percent(40)) input.run = any_run();
  return input;
}

Input InputGenerator::for_session(const Session& session) {
  // One that only waits would seldom live to see its timer.
  if (is_gentle_ && !session.call && !session.report && !session.state->final && rng_.percent(90))
    return resume_or_close(Kind::kResume, session);
  if (awaited_events(session).empty()) {
    if (rng_.percent(55)) return resume_or_close(Kind::kClose, session);
    if (rng_.percent(35)) return resume_or_close(Kind::kResume, session);
    return rng_.percent(25) ? open() : event(session);
  }
  if (rng_.percent(6)) return resume_or_close(Kind::kResume, session);
  // A quiet batch lets even the widest join finish.
  if (noise() && rng_.percent(25)) return rng_.percent(50) ? open() : resume_or_close(Kind::kClose, session);
  return event(session);
}

Input InputGenerator::resume_or_close(Kind kind, const Session& session) {
  return {.kind = kind, .run = noise() ? any_run() : own_run(session)};
}

const Event& InputGenerator::choose_event(const Session& session) {
  const std::vector<const Event*> awaited = awaited_events(session);
  if (awaited.empty() || (noise() && rng_.percent(60))) return rng_.pick(session.program->events);
  const bool joining = session.call && session.call->count > 1 && !session.call->unanswered.empty();
  return joining && !noise() ? *awaited.front() : *rng_.pick(awaited);
}

Input InputGenerator::event(const Session& session) {
  const Event& chosen = choose_event(session);
  Input input{.name = chosen.name, .run = own_run(session)};
  const size_t field_count = rng_.percent(60) ? chosen.fields.size() : rng_.below(chosen.fields.size() + 1);
  for (const std::string& name : rng_.sample(chosen.fields, field_count)) {
    input.values.push_back({name, any_value()});
  }
  if (session.call && !session.call->unanswered.empty() && rng_.percent(85)) {
    input.call = session.call->id;
    input.index = rng_.pick(session.call->unanswered);
  }
  if (session.seq != kMax && rng_.percent(25)) input.seq = next_seq(session);
  // Two flaws at once show the order of the checks.
  while (noise()) spoil(input, session);
  return input;
}

void InputGenerator::spoil(Input& input, const Session& session) {
  const uint32_t latest = session.calls_issued;
  const uint32_t count = session.call ? session.call->count : 1;
  switch (rng_.below(7)) {
    case 0:
      input.name = rng_.pick(events_);
      input.values.resize(std::min<size_t>(input.values.size(), 1));
      break;
    case 1: add_stray_value(input); break;
    case 2: input.seq = rng_.percent(60) ? session.seq.value_or(kMin) : random_value(rng_); break;
    case 3: input.run = any_run(); break;
    case 4:
      input.call = rng_.one_of({0U, latest, latest + 1, latest / 2, latest + 0x1'0000, 0xFFFF'FFFEU});
      break;
    case 5: input.index = rng_.one_of({count, count, count + 1, 255U, 256U, 0xFFFFU}); break;
    default: input.call = latest; input.index = static_cast<uint32_t>(rng_.below(count));
  }
}

// A name from any program. It takes another's place, so that the input is no longer than a valid one.
void InputGenerator::add_stray_value(Input& input) {
  if (value_names_.empty()) return;
  const NamedValue stray{rng_.pick(value_names_), random_value(rng_)};
  if (find_named(input.values, stray.name) != nullptr) return;
  if (input.values.empty()) input.values.emplace_back();
  input.values[rng_.below(input.values.size())] = stray;
}

int64_t InputGenerator::any_value() {
  return is_gentle_ && rng_.percent(90) ? rng_.one_of({0, 0, 0, 0, 1, 1, 2, 3, 5, 8}) : random_value(rng_);
}

int64_t InputGenerator::next_seq(const Session& session) {
  if (!session.seq) return random_value(rng_);
  const auto gap = rng_.one_of<int64_t>({1, 1, 1, 2, 100, int64_t{1} << 32});
  return *session.seq > kMax - gap ? kMax : *session.seq + gap;
}

uint64_t InputGenerator::own_run(const Session& session) {
  return session.run <= last_known_run_ && rng_.percent(50) ? session.run : 0;
}

uint64_t InputGenerator::any_run() {
  return last_known_run_ == 0 || rng_.percent(25) ? kNoSuchRun : 1 + rng_.below(last_known_run_);
}

}  // namespace oracle

#include "tests/oracle/world.hpp"

#include <algorithm>
#include <utility>

namespace oracle {
namespace {

Decision refusal(const Input& input, Reason reason, const std::string& subject = {}) {
  return {.session = input.session,
          .tag = input.tag,
          .status = Status::kRefused,
          .reason = reason,
          .subject = subject};
}

Decision standing(const Session& session, Status status, uint32_t tag) {
  return {.session = session.key,
          .tag = tag,
          .run = session.run,
          .status = status,
          .state = session.state->name,
          .final = session.state->final};
}

// Describes the call to one recipient, and remembers if that is the one who is to make it.
Call hand_out(Session& session, IssuedCall& issued, bool to_owner, int64_t now_ms) {
  const State& state = *session.state;
  const bool elsewhere = !to_owner || !state.queue.empty();
  Call call{.id = issued.id,
            .effect = state.call,
            .count = issued.count,
            .args = issued.args,
            .elsewhere = elsewhere,
            .redelivered = issued.delivered};
  if (elsewhere) return call;
  issued.delivered = true;
  if (issued.patience_ms) session.timeout_due_ms = due_after(now_ms, *issued.patience_ms);
  return call;
}

Decision account(Session& session, const Outcome& outcome, Status status, uint32_t tag, bool to_owner,
                 int64_t now_ms) {
  Decision decision = standing(session, status, tag);
  decision.reason = outcome.fault;
  if (decision.final) decision.result = session.result;
  decision.report = session.report;
  if (outcome.entered && session.call) decision.call = hand_out(session, *session.call, to_owner, now_ms);
  return decision;
}

void notify_owner(Session& session, const Outcome& outcome, Status status, int64_t now_ms,
                  std::vector<Delivery>& out) {
  if (!session.owner) return;
  const Owner owner = *session.owner;
  out.push_back({owner.client, account(session, outcome, status, owner.tag, true, now_ms)});
  out.back().decision.notice = true;
}

bool names_other_run(const Input& input, const Session& session) {
  return input.run != 0 && input.run != session.run;
}

std::optional<Decision> check_names(const Input& input, const Program& program) {
  const Event* event = find_named(program.events, input.name);
  if (event == nullptr) return refusal(input, Reason::kUnknownEvent, input.name);
  for (const NamedValue& value : input.values) {
    if (std::count(event->fields.begin(), event->fields.end(), value.name) == 0) {
      return refusal(input, Reason::kUnknownField, value.name);
    }
  }
  return std::nullopt;
}

// The decision on an event that gets no further than the checks.
std::optional<Decision> check_event(const Input& input, const Session& session) {
  if (auto refused = check_names(input, *session.program)) return refused;
  const auto answer = [&](Status status) { return standing(session, status, input.tag); };
  if (input.seq && session.seq && *input.seq <= *session.seq) return answer(Status::kDuplicate);
  if (session.state->final || names_other_run(input, session)) return answer(Status::kStale);
  if (input.call == 0) return std::nullopt;
  if (!session.call || session.call->id != input.call) return answer(Status::kStale);
  if (input.index >= session.call->count) return refusal(input, Reason::kIndexOutOfRange);
  if (!session.call->unanswered.contains(input.index)) return answer(Status::kDuplicate);
  return std::nullopt;
}

Decision resume(Client sender, const Input& input, Session& session, int64_t now_ms, Tally& tally) {
  session.owner = Owner{sender, input.tag, input.tell_close};
  Decision decision = standing(session, Status::kApplied, input.tag);
  if (decision.final) decision.result = session.result;
  decision.report = session.report;
  if (session.call && !session.call->unanswered.empty()) {
    const std::optional<int64_t> old_due_ms = session.timeout_due_ms;
    Call call = hand_out(session, *session.call, true, now_ms);
    if (old_due_ms && old_due_ms < session.timeout_due_ms) ++tally.timeouts_put_off;
    call.open_indexes.assign(session.call->unanswered.begin(), session.call->unanswered.end());
    decision.call = std::move(call);
  }
  return decision;
}

bool is_owner(Client client, const Session& session) {
  return session.owner && session.owner->client == client;
}

void lose_owner(Session& session, Tally& tally) {
  session.owner.reset();
  const bool held = session.call && !session.call->unanswered.empty();
  if (!held || !session.state->timeout_from_delivery || !session.timeout_due_ms) return;
  session.timeout_due_ms.reset();
  ++tally.timeouts_abandoned;
}

Decision disown(Client sender, const Input& input, Session& session, Tally& tally) {
  if (!is_owner(sender, session)) return standing(session, Status::kIgnored, input.tag);
  lose_owner(session, tally);
  return standing(session, Status::kApplied, input.tag);
}

}  // namespace

uint32_t World::load(const Program& program) {
  std::deque<Program>& versions = versions_[program.name];
  if (versions.empty() || versions.back() != program) versions.push_back(program);
  return static_cast<uint32_t>(versions.size());
}

const Program* World::newest(const std::string& name) const {
  return versions_.contains(name) ? &versions_.at(name).back() : nullptr;
}

std::vector<Delivery> World::apply(Client sender, const Input& input) {
  std::vector<Delivery> out = decide(sender, input);
  wake_all(out);
  // Without retention a session goes as soon as it ends.
  const auto found = sessions_.find(input.session);
  if (found != sessions_.end() && expired(found->second)) {
    sessions_.erase(found);
    ++tally_.forgotten;
  }
  return out;
}

std::vector<Delivery> World::decide(Client sender, const Input& input) {
  if (input.kind == Kind::kOpen) return {{sender, open(sender, input)}};
  const auto found = sessions_.find(input.session);
  if (found == sessions_.end()) return {{sender, refusal(input, Reason::kNoSession)}};
  Session& session = found->second;
  if (input.kind == Kind::kEvent) return event(sender, input, session);
  if (names_other_run(input, session)) return {{sender, standing(session, Status::kStale, input.tag)}};
  if (input.kind == Kind::kDisown) return {{sender, disown(sender, input, session, tally_)}};
  if (input.kind == Kind::kResume) {
    sharing_.note_resume(session);
    return {{sender, resume(sender, input, session, now_ms_, tally_)}};
  }

  std::vector<Delivery> out{{sender, {.session = session.key, .tag = input.tag, .run = session.run}}};
  if (const auto& owner = session.owner; owner && owner->hears_close && owner->client != sender) {
    out.push_back(
        {owner->client, {.session = session.key, .tag = owner->tag, .run = session.run, .notice = true}});
  }
  sharing_.remove(session);
  sessions_.erase(found);
  return out;
}

Decision World::open(Client sender, const Input& input) {
  const Program* program = newest(input.name);
  if (program == nullptr) return refusal(input, Reason::kUnknownProgram, input.name);
  Values vars;
  for (const auto& [name, value] : program->vars) vars[name] = value;
  for (const auto& [name, value] : settable_built_ins(*program)) vars[name] = value;
  for (const auto& [name, value] : input.values) {
    if (!vars.contains(name)) return refusal(input, Reason::kUnknownVar, name);
    vars[name] = value;
  }
  for (const auto& [name, value] : kept_built_ins(*program)) vars[name] = value;
  if (!program->needs.empty() && !input.session.starts_with(kSharedPrefix))
    return refusal(input, Reason::kNotShared);
  if (sessions_.contains(input.session)) {
    return standing(sessions_.at(input.session), Status::kDuplicate, input.tag);
  }

  Session& session = sessions_[input.session];
  session = {.key = input.session,
             .run = ++last_run_,
             .program = program,
             .version = static_cast<uint32_t>(versions_.at(input.name).size()),
             .kept = input.keep,
             .owner = Owner{sender, input.tag, input.tell_close},
             .vars = std::move(vars),
             .opened_ms = now_ms_};
  const Outcome outcome = start(session, now_ms_, tally_);
  sharing_.add(session);
  sharing_.follow_up({&session});
  return account(session, outcome, Status::kApplied, input.tag, true, now_ms_);
}

std::vector<Delivery> World::event(Client sender, const Input& input, Session& session) {
  if (const auto decision = check_event(input, session)) return {{sender, *decision}};

  Trigger trigger{.event = input.name};
  for (const auto& [name, value] : input.values) trigger.fields[name] = value;
  if (input.call != 0) trigger.copy = input.index;
  const std::optional<Outcome> outcome = step(session, trigger, now_ms_, tally_);
  if (!outcome) return {{sender, standing(session, Status::kIgnored, input.tag)}};
  if (input.seq) session.seq = input.seq;
  sharing_.follow_up({&session});

  const bool from_owner = is_owner(sender, session);
  std::vector<Delivery> out;
  out.push_back({sender, account(session, *outcome, Status::kApplied, input.tag, from_owner, now_ms_)});
  if (!from_owner) notify_owner(session, *outcome, Status::kApplied, now_ms_, out);
  return out;
}

std::vector<Delivery> World::disconnect(Client client) {
  for (auto& [key, session] : sessions_) {
    if (is_owner(client, session)) lose_owner(session, tally_);
  }
  std::vector<Delivery> out;
  wake_all(out);
  return out;
}

std::optional<int64_t> World::next_due_ms() const {
  int64_t next_ms = kMax;
  for (const auto& [key, session] : sessions_) {
    next_ms =
        std::min({next_ms, session.deadline_due_ms.value_or(kMax), session.timeout_due_ms.value_or(kMax)});
  }
  if (next_ms == kMax) return std::nullopt;
  return next_ms;
}

std::vector<Delivery> World::advance_to(int64_t until_ms) {
  std::vector<Delivery> out;
  for (auto due_ms = next_due_ms(); due_ms && *due_ms <= until_ms; due_ms = next_due_ms()) {
    now_ms_ = *due_ms;
    std::vector<Session*> stepped;
    for (auto& [key, session] : sessions_) {
      if (session.deadline_due_ms == now_ms_ && session.timeout_due_ms == now_ms_) ++tally_.timer_ties;
      fire(session, session.deadline_due_ms, kDeadline, out);
      if (fire(session, session.timeout_due_ms, kTimeout, out)) stepped.push_back(&session);
    }
    sharing_.note_timers(stepped.size());
    sharing_.follow_up(stepped);
    wake_all(out);
  }
  now_ms_ = std::max(now_ms_, until_ms);
  tally_.forgotten += std::erase_if(sessions_, [this](const auto& entry) { return expired(entry.second); });
  return out;
}

bool World::fire(Session& session, std::optional<int64_t>& due_ms, const char* event,
                 std::vector<Delivery>& out) {
  if (due_ms != now_ms_) return false;
  due_ms.reset();
  if (&due_ms == &session.timeout_due_ms && session.state->timeout_from_delivery)
    ++tally_.timeouts_from_delivery;
  run_timer(session, event, out);
  return true;
}

void World::wake_all(std::vector<Delivery>& out) {
  for (auto woken = sharing_.look(); !woken.empty(); woken = sharing_.look()) {
    for (Session* session : woken) run_timer(*session, kWake, out);
    sharing_.follow_up(woken);
  }
}

void World::run_timer(Session& session, const char* event, std::vector<Delivery>& out) {
  ++tally_.timers;
  if (const std::optional<Outcome> outcome = step(session, {.event = event}, now_ms_, tally_)) {
    notify_owner(session, *outcome, Status::kTimer, now_ms_, out);
  } else {
    ++tally_.timers_unmatched;
  }
}

bool World::expired(const Session& session) const {
  return session.state->final && !session.kept && now_ms_ - session.finished_ms >= retention_ms_;
}

std::optional<Inspection> World::inspect(const std::string& key) const {
  if (!sessions_.contains(key)) return std::nullopt;
  const Session& session = sessions_.at(key);
  const auto time_to = [this](std::optional<int64_t> due_ms) -> std::optional<int64_t> {
    if (!due_ms) return std::nullopt;
    return *due_ms - now_ms_;
  };
  return Inspection{.program = session.program->name,
                    .version = session.version,
                    .run = session.run,
                    .state = session.state->name,
                    .vars = session.vars,
                    .report = session.report,
                    .age_ms = now_ms_ - session.opened_ms,
                    .timeout_in_ms = time_to(session.timeout_due_ms),
                    .deadline_in_ms = time_to(session.deadline_due_ms),
                    .seq = session.seq,
                    .kept = session.kept,
                    .owned = session.owner.has_value()};
}

}  // namespace oracle

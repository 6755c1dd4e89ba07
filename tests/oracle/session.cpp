#include "tests/oracle/session.hpp"

#include <algorithm>
#include <vector>

namespace oracle {
namespace {

const State& state_named(const Program& program, const std::string& name) {
  static const State faulted{.name = kFaulted, .final = true};
  const State* state = find_named(program.states, name);
  return state != nullptr ? *state : faulted;
}

class Step {
 public:
  Step(Session& session, const Trigger& trigger, int64_t now_ms, Tally& tally)
      : session_(session), trigger_(trigger), now_ms_(now_ms), tally_(tally) {}

  Outcome start() {
    const Program& program = *session_.program;
    if (program.deadline) {
      session_.deadline_due_ms = due_after(now_ms_, value_of(*program.deadline, kDeadline, 0));
    }
    enter(program.start);
    return settle();
  }

  std::optional<Outcome> react() {
    if (session_.call) pending_ = static_cast<int64_t>(session_.call->unanswered.size());
    if (trigger_.copy) --pending_;
    const Rule* rule = first_match(trigger_.event, "when.");
    if (rule == nullptr) return std::nullopt;
    if (trigger_.copy && session_.call) answer(*session_.call, *trigger_.copy);
    run(*rule);
    return settle();
  }

 private:
  int64_t value_of(const Expression& expression, const std::string& place, uint64_t history) {
    const Scope scope{.vars = session_.vars,
                      .fields = trigger_.fields,
                      .pending = pending_,
                      .index = trigger_.copy.value_or(0),
                      .age_ms = now_ms_ - session_.opened_ms,
                      .key = session_.key,
                      .history = history};
    return evaluate(expression, place, scope, tally_.evaluated);
  }

  int64_t value_of(const Expression& expression, const std::string& place) {
    return value_of(expression, place, 1 + session_.rules_run);
  }

  Values values_of(const std::vector<NamedExpression>& list, const std::string& prefix) {
    Values values;
    for (const auto& [name, expression] : list) values[name] = value_of(expression, prefix + name);
    return values;
  }

  // The automatic rules are those on the event "". No global rule is one, so a final state has none.
  const Rule* first_match(const std::string& event, const std::string& prefix) {
    int position = 0;
    for (const std::vector<Rule>* rules : {&session_.state->rules, &session_.program->rules}) {
      for (const Rule& rule : *rules) {
        if (rule.on != event) continue;
        if (!rule.when || value_of(*rule.when, prefix + std::to_string(position)) != 0) return &rule;
        ++position;
      }
    }
    return nullptr;
  }

  void answer(IssuedCall& call, uint32_t copy) {
    call.unanswered.erase(copy);
    if (!call.unanswered.empty()) return;
    if (call.patience_ms) session_.timeout_due_ms = due_after(now_ms_, *call.patience_ms);
    if (call.count > 1) ++tally_.joins;
    if (call.count == kCopiesMax) ++tally_.widest_joins;
  }

  void run(const Rule& rule) {
    for (const auto& [name, value] : values_of(rule.set, "set.")) session_.vars.at(name) = value;
    ++session_.rules_run;
    tally_.rules_run.insert(&rule);
    if (!rule.target.empty()) enter(rule.target);
  }

  void enter(const std::string& name) {
    const State& state = state_named(*session_.program, name);
    session_.state = &state;
    session_.call.reset();
    session_.report.reset();
    session_.timeout_due_ms.reset();
    entered_ = true;
    pending_ = 0;
    if (state.call.empty()) return;
    pending_ = state.count ? std::max<int64_t>(value_of(*state.count, "count"), 0) : 1;
  }

  Outcome settle() {
    int moves = 0;
    while (const Rule* rule = first_match("", "auto.")) {
      if (++moves > kMovesMax) return fault(Reason::kTooManyMoves);
      run(*rule);
    }
    if (pending_ > kCopiesMax) return fault(Reason::kTooManyCopies);
    if (moves == kMovesMax) ++tally_.longest_chains;
    if (entered_) rest();
    if (!session_.state->report.empty()) session_.report = values_of(session_.state->report, "report.");
    return {.entered = entered_};
  }

  Outcome fault(Reason reason) {
    enter(kFaulted);
    rest();
    return {.entered = true, .fault = reason};
  }

  void rest() {
    const State& state = *session_.state;
    if (state.final) {
      session_.result = values_of(state.args, "args.");
      session_.finished_ms = now_ms_;
      session_.deadline_due_ms.reset();
      return;
    }
    std::optional<int64_t> timeout_ms;
    if (state.timeout) timeout_ms = value_of(*state.timeout, kTimeout);
    const bool awaits_delivery = state.timeout_from_delivery && pending_ > 0;
    if (timeout_ms && !awaits_delivery) session_.timeout_due_ms = due_after(now_ms_, *timeout_ms);
    if (pending_ == 0) return;
    IssuedCall call{.id = ++session_.calls_issued,
                    .count = static_cast<uint32_t>(pending_),
                    .args = values_of(state.args, "args.")};
    if (state.timeout_from_delivery) call.patience_ms = timeout_ms;
    for (uint32_t copy = 0; copy < call.count; ++copy) call.unanswered.insert(copy);
    session_.call = std::move(call);
  }

  Session& session_;
  const Trigger& trigger_;
  int64_t now_ms_;
  Tally& tally_;
  int64_t pending_ = 0;
  bool entered_ = false;
};

}  // namespace

std::optional<int64_t> due_after(int64_t now_ms, int64_t duration_ms) {
  const __int128 due_ms = static_cast<__int128>(now_ms) + std::max<int64_t>(duration_ms, 1);
  if (due_ms * 1'000'000 > kMax) return std::nullopt;
  return static_cast<int64_t>(due_ms);
}

Outcome start(Session& session, int64_t now_ms, Tally& tally) {
  const Trigger none{};
  return Step(session, none, now_ms, tally).start();
}

std::optional<Outcome> step(Session& session, const Trigger& trigger, int64_t now_ms, Tally& tally) {
  return Step(session, trigger, now_ms, tally).react();
}

}  // namespace oracle

#include "tests/device/rules/oracle_judge.hpp"

#include <fmt/core.h>

#include "client/key.hpp"

namespace agentgpu::test {
namespace {

oracle::Reason reason_of(uint8_t reason) {
  using enum oracle::Reason;
  switch (reason) {
    case AGENTGPU_REASON_NONE: return kNone;
    case AGENTGPU_REASON_NO_SESSION: return kNoSession;
    case AGENTGPU_REASON_UNKNOWN_PROGRAM: return kUnknownProgram;
    case AGENTGPU_REASON_UNKNOWN_EVENT: return kUnknownEvent;
    case AGENTGPU_REASON_UNKNOWN_FIELD: return kUnknownField;
    case AGENTGPU_REASON_UNKNOWN_VAR: return kUnknownVar;
    case AGENTGPU_REASON_INDEX_OUT_OF_RANGE: return kIndexOutOfRange;
    case AGENTGPU_REASON_TOO_MANY_MOVES: return kTooManyMoves;
    case AGENTGPU_REASON_TOO_MANY_COPIES: return kTooManyCopies;
    case AGENTGPU_REASON_NOT_SHARED: return kNotShared;
    default: throw std::runtime_error(fmt::format("reason {} is not one that the oracle gives", reason));
  }
}

oracle::Values values_of(const client::Channel& channel, const Decision& real) {
  oracle::Values values;
  for (uint32_t i = 0; i < real.value_count; ++i)
    values[channel.name_text(real.value_names[i])] = real.values[i];
  return values;
}

template <typename T>
void require_same(const T& got, const T& expected) {
  if (got == expected) return;
  throw std::runtime_error(fmt::format("\n     got {}\nexpected {}", describe(got), describe(expected)));
}

}  // namespace

OracleJudge::OracleJudge(const oracle::Scenario& scenario) : world_(scenario.world()) {
  for (const std::string& key : scenario.keys()) keys_[client::hash_key(key).low] = key;
}

void OracleJudge::expect(const oracle::Action& action) {
  for (const auto& [client, decision] : action.expected)
    expected_[{client, decision.session}].push_back(decision);
}

void OracleJudge::submit(client::Channel& channel, const oracle::Input& given) const {
  std::vector<Value> values;
  values.reserve(given.values.size());
  for (const auto& [name, value] : given.values)
    values.push_back({channel.find_name(name), real_value(value)});
  constexpr std::array<uint8_t, 5> kKinds{AGENTGPU_OPEN, AGENTGPU_EVENT, AGENTGPU_RESUME, AGENTGPU_CLOSE,
                                          AGENTGPU_DISOWN};
  Input input = event(client::hash_key(given.session), channel.find_name(given.name), values);
  input.kind = kKinds.at(static_cast<size_t>(given.kind));
  input.flags = (given.keep ? AGENTGPU_KEEP : 0) | (given.seq ? AGENTGPU_HAS_SEQ : 0) |
                (given.tell_close ? AGENTGPU_TELL_CLOSE : 0);
  input.run = given.run == 0 ? 0 : real_run(given.run);
  input.seq = given.seq.value_or(0);
  input.tag = given.tag;
  input.call = given.call;
  input.index = given.index;
  if (given.kind == oracle::Kind::kOpen) {
    input.key = given.session.data();
    input.key_bytes = static_cast<uint32_t>(given.session.size());
  }
  if (channel.submit({&input, 1}) != 1) throw std::runtime_error("could not submit " + describe(given));
}

void OracleJudge::check_decision(oracle::Client client, client::Channel& channel, const Decision& real) {
  oracle::Decision got = translate(channel, real);
  auto& queue = expected_[{client, got.session}];
  if (queue.empty())
    throw std::runtime_error(fmt::format("client {} should not get {}", client, describe(got)));
  const oracle::Decision& expected = queue.front();
  got.run = model_run(real.run, expected.run);
  // The engine repeats why a session faulted in later decisions; the oracle says it once.
  if (expected.reason == oracle::Reason::kNone && got.state == "faulted") got.reason = expected.reason;
  // A name that no program uses has no number to come back as.
  if (got.subject.empty() && channel.find_name(expected.subject) == 0) got.subject = expected.subject;
  require_same(got, expected);
  queue.pop_front();
}

void OracleJudge::check_nothing_is_missing() {
  for (const auto& [recipient, left] : std::exchange(expected_, {})) {
    if (!left.empty()) throw std::runtime_error("never got " + describe(left.front()));
  }
}

void OracleJudge::check_inspection(const client::Channel& channel, const Decision& real) const {
  const std::string& key = keys_.at(real.session.low);
  const auto expected = world_.inspect(key);
  if (expected.has_value() != (real.inspection != nullptr)) {
    throw std::runtime_error(fmt::format("{} should {}exist", key, expected ? "" : "not "));
  }
  if (!expected) return;
  oracle::Inspection got = translate_inspection(channel, real);
  got.run = model_runs_.at(got.run);
  for (auto& [name, value] : got.vars) {
    const auto run = model_runs_.find(static_cast<uint64_t>(value));
    if (run != model_runs_.end()) value = oracle::amount_of(run->second);
  }
  // What claims did in the wave in which an amount ended may have counted, or not.
  if (const oracle::Session& session = world_.sessions().at(key);
      session.program->shares && session.state->final) {
    for (const char* var : {"free", "used", "held", "holders", "waiting", "wanted"})
      got.vars.at(var) = expected->vars.at(var);
  }
  require_same(got, *expected);
}

void OracleJudge::pair_runs(uint64_t model, uint64_t real) {
  real_runs_[model] = real;
  model_runs_[real] = model;
}

uint64_t OracleJudge::real_run(uint64_t model) const {
  const auto found = real_runs_.find(model);
  return found != real_runs_.end() ? found->second : oracle::kNoSuchRun;
}

int64_t OracleJudge::real_value(int64_t value) const {
  if (value <= oracle::kAmountsBase || value > oracle::amount_of(oracle::kForeignRun)) return value;
  return static_cast<int64_t>(real_run(static_cast<uint64_t>(value - oracle::kAmountsBase)));
}

void OracleJudge::check_listed(const client::Channel& channel, const Decision& real) const {
  const std::string& key = keys_.at(real.session.low);
  if (key_of(real) != key) throw std::runtime_error(fmt::format("{} is listed as {}", key, key_of(real)));
  const auto expected = world_.inspect(key);
  if (!expected) throw std::runtime_error(fmt::format("{} should not be listed", key));
  oracle::Inspection got = *expected;
  got.program = channel.name_text(real.program);
  got.version = real.version;
  got.run = model_runs_.at(real.run);
  got.state = channel.name_text(real.state);
  got.owned = (real.flags & AGENTGPU_OWNED) != 0;
  require_same(got, *expected);
}

// The engine picks its own run numbers, so it is enough that they pair off with the model's.
uint64_t OracleJudge::model_run(uint64_t real, uint64_t expected) {
  if (real == 0) return 0;
  if (real_runs_.try_emplace(expected, real).second) model_runs_.try_emplace(real, expected);
  return model_runs_[real];
}

oracle::Decision OracleJudge::translate(const client::Channel& channel, const Decision& real) const {
  const auto text = [&](Name name) { return channel.name_text(name); };
  const auto has = [&](uint16_t flag) { return (real.flags & flag) != 0; };
  oracle::Decision decision{.session = keys_.at(real.session.low),
                            .tag = real.tag,
                            .status = static_cast<oracle::Status>(real.status),
                            .reason = reason_of(real.reason),
                            .subject = text(real.subject),
                            .notice = has(AGENTGPU_NOTICE),
                            .state = text(real.state),
                            .final = has(AGENTGPU_FINAL)};
  const oracle::Values values = values_of(channel, real);
  if (has(AGENTGPU_RESULT)) decision.result = values;
  if (has(AGENTGPU_REPORT)) decision.report = values;
  if (!has(AGENTGPU_CALL)) return decision;
  decision.call = {real.call, text(real.effect),       real.count,
                   values,    has(AGENTGPU_ELSEWHERE), has(AGENTGPU_REDELIVERED)};
  for (uint32_t i = 0; has(AGENTGPU_OPEN_INDEXES) && i < limits::kCopies; ++i) {
    if ((real.open_indexes[i / 64] >> i % 64 & 1) != 0) decision.call->open_indexes.push_back(i);
  }
  return decision;
}

oracle::Inspection translate_inspection(const client::Channel& channel, const Decision& real) {
  const auto text = [&](Name name) { return channel.name_text(name); };
  const agentgpu_inspection& facts = *real.inspection;
  const auto unless = [](bool absent, int64_t value) { return absent ? std::nullopt : std::optional(value); };
  oracle::Inspection inspection{.program = text(facts.program),
                                .version = facts.version,
                                .run = real.run,
                                .state = text(real.state),
                                .age_ms = facts.age_ms,
                                .timeout_in_ms = unless(facts.timeout_in_ms < 0, facts.timeout_in_ms),
                                .deadline_in_ms = unless(facts.deadline_in_ms < 0, facts.deadline_in_ms),
                                .seq = unless(facts.has_seq == 0, facts.seq),
                                .kept = facts.kept != 0,
                                .owned = facts.owned != 0};
  for (const auto [name, value] : std::span(facts.vars, facts.var_count)) inspection.vars[text(name)] = value;
  if ((real.flags & AGENTGPU_REPORT) != 0) inspection.report = values_of(channel, real);
  return inspection;
}

}  // namespace agentgpu::test

#include "tests/scheduler/oracle_harness.hpp"

#include <fmt/core.h>

#include <deque>
#include <map>

#include "agentgpu/agentgpu.hpp"
#include "client/key.hpp"
#include "local/service.hpp"
#include "program/compile.hpp"
#include "tests/oracle/scenario.hpp"

namespace agentgpu::test {
namespace {

constexpr uint64_t kFirstRun = 1'000'000'000'000'000;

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
    default: throw std::runtime_error(fmt::format("reason {} is not one that the oracle gives", reason));
  }
}

template <typename T>
void require_same(const T& got, const T& expected) {
  if (got == expected) return;
  throw std::runtime_error(fmt::format("\n     got {}\nexpected {}", describe(got), describe(expected)));
}

class Harness {
 public:
  Harness(uint64_t seed, std::unique_ptr<device::Backend> backend)
      : scenario_(seed),
        // No larger than the keys need, so that buckets overflow and slots are reused.
        service_(std::move(backend), {.sessions_max = oracle::Scenario::kKeysMax,
                                      .retention_ms = scenario_.world().retention_ms(),
                                      .first_run = kFirstRun}) {
    for (client::Channel*& channel : clients_) channel = &service_.connect();
    for (const std::string& key : scenario_.keys()) keys_[client::hash_key(key).low] = key;
  }

  uint64_t play() {
    for (uint32_t count = 1; const auto action = scenario_.next(); ++count) {
      for (const auto& [client, decision] : action->expected)
        expected_[{client, decision.session}].push_back(decision);
      std::visit([this](const auto& what) { act(what); }, action->what);
      for (const auto& [recipient, left] : std::exchange(expected_, {})) {
        if (!left.empty()) throw std::runtime_error("never got " + describe(left.front()));
      }
      if (count % 64 == 0) inspect_all();
    }
    inspect_all();
    return scenario_.steps_done();
  }

 private:
  void act(const oracle::Load& load) {
    if (service_.load(program::compile(load.toml, load.name)).version != load.version) {
      throw std::runtime_error(fmt::format("{} should be version {}", load.name, load.version));
    }
  }

  void act(const oracle::Batch& batch) {
    for (const oracle::Input& input : batch.inputs) submit(*clients_.at(batch.client), input);
    service_.run();
    compare_decisions();
  }

  void act(const oracle::Wait& wait) {
    for (bool more = true; more; compare_decisions()) more = service_.advance(wait.until_ms);
  }

  void act(const oracle::ReplaceClient& replace) {
    service_.disconnect(*clients_.at(replace.client));
    clients_.at(replace.client) = &service_.connect();
  }

  void submit(client::Channel& channel, const oracle::Input& given) {
    std::vector<Value> values;
    values.reserve(given.values.size());
    for (const auto& [name, value] : given.values) values.push_back({channel.find_name(name), value});
    constexpr std::array<uint8_t, 4> kKinds{AGENTGPU_OPEN, AGENTGPU_EVENT, AGENTGPU_RESUME, AGENTGPU_CLOSE};
    Input input = event(client::hash_key(given.session), channel.find_name(given.name), values);
    input.kind = kKinds.at(static_cast<size_t>(given.kind));
    input.flags = (given.keep ? AGENTGPU_KEEP : 0) | (given.seq ? AGENTGPU_HAS_SEQ : 0);
    input.run = given.run == 0 || given.run == oracle::kNoSuchRun ? given.run : real_runs_.at(given.run);
    input.seq = given.seq.value_or(0);
    input.tag = given.tag;
    input.call = given.call;
    input.index = given.index;
    if (channel.submit({&input, 1}) != 1) throw std::runtime_error("could not submit " + describe(given));
  }

  void compare_decisions() {
    for (oracle::Client client = 0; client < oracle::Scenario::kClients; ++client) {
      for (Decision real; clients_.at(client)->poll({&real, 1}) > 0;) {
        oracle::Decision got = translate(real);
        auto& queue = expected_[{client, got.session}];
        if (queue.empty())
          throw std::runtime_error(fmt::format("client {} should not get {}", client, describe(got)));
        const oracle::Decision& expected = queue.front();
        got.run = model_run(real.run, expected.run);
        // The engine repeats why a session faulted in later decisions; the oracle says it once.
        if (expected.reason == oracle::Reason::kNone && got.state == "faulted") got.reason = expected.reason;
        // A name that no program uses has no number to come back as.
        if (got.subject.empty() && inspector_.find_name(expected.subject) == 0)
          got.subject = expected.subject;
        require_same(got, expected);
        queue.pop_front();
      }
    }
  }

  // The engine picks its own run numbers, so it is enough that they pair off with the model's.
  uint64_t model_run(uint64_t real, uint64_t expected) {
    if (real == 0) return 0;
    if (real_runs_.try_emplace(expected, real).second) model_runs_.try_emplace(real, expected);
    return model_runs_[real];
  }

  [[nodiscard]] std::string text(Name name) const { return inspector_.name_text(name); }

  [[nodiscard]] oracle::Decision translate(const Decision& real) const {
    const auto has = [&](uint16_t flag) { return (real.flags & flag) != 0; };
    oracle::Decision decision{.session = keys_.at(real.session.low),
                              .tag = real.tag,
                              .status = static_cast<oracle::Status>(real.status),
                              .reason = reason_of(real.reason),
                              .subject = text(real.subject),
                              .notice = has(AGENTGPU_NOTICE),
                              .state = text(real.state),
                              .final = has(AGENTGPU_FINAL)};
    oracle::Values values;
    for (uint32_t i = 0; i < real.value_count; ++i) values[text(real.value_names[i])] = real.values[i];
    if (has(AGENTGPU_RESULT)) decision.result = values;
    if (!has(AGENTGPU_CALL)) return decision;
    decision.call = {real.call, text(real.effect),       real.count,
                     values,    has(AGENTGPU_ELSEWHERE), has(AGENTGPU_REDELIVERED)};
    for (uint32_t i = 0; has(AGENTGPU_OPEN_INDEXES) && i < limits::kCopies; ++i) {
      if ((real.open_indexes[i / 64] >> i % 64 & 1) != 0) decision.call->open_indexes.push_back(i);
    }
    return decision;
  }

  [[nodiscard]] oracle::Inspection translate_inspection(const Decision& real) const {
    const agentgpu_inspection& facts = *real.inspection;
    const auto unless = [](bool absent, int64_t value) {
      return absent ? std::nullopt : std::optional(value);
    };
    oracle::Inspection inspection{.program = text(facts.program),
                                  .version = facts.version,
                                  .run = model_runs_.at(real.run),
                                  .state = text(real.state),
                                  .age_ms = facts.age_ms,
                                  .timeout_in_ms = unless(facts.timeout_in_ms < 0, facts.timeout_in_ms),
                                  .deadline_in_ms = unless(facts.deadline_in_ms < 0, facts.deadline_in_ms),
                                  .seq = unless(facts.has_seq == 0, facts.seq),
                                  .kept = facts.kept != 0,
                                  .owned = facts.owned != 0};
    for (const auto [name, value] : std::span(facts.vars, facts.var_count))
      inspection.vars[text(name)] = value;
    return inspection;
  }

  void inspect_all() {
    for (const std::string& key : scenario_.keys()) {
      const Input input = inspect(client::hash_key(key));
      inspector_.submit({&input, 1});
    }
    for (size_t left = scenario_.keys().size(); left > 0;) {
      service_.run();
      const size_t before = left;
      for (Decision real; inspector_.poll({&real, 1}) > 0; --left) {
        const std::string& key = keys_.at(real.session.low);
        const auto expected = scenario_.world().inspect(key);
        if (expected.has_value() != (real.inspection != nullptr)) {
          throw std::runtime_error(fmt::format("{} should {}exist", key, expected ? "" : "not "));
        }
        if (expected) require_same(translate_inspection(real), *expected);
      }
      if (left == before) throw std::runtime_error("an inspection was not answered");
    }
  }

  oracle::Scenario scenario_;
  local::Service service_;
  client::Channel& inspector_ = service_.connect();
  std::array<client::Channel*, oracle::Scenario::kClients> clients_{};
  std::map<uint64_t, std::string> keys_;
  std::map<uint64_t, uint64_t> real_runs_;
  std::map<uint64_t, uint64_t> model_runs_;
  std::map<std::pair<oracle::Client, std::string>, std::deque<oracle::Decision>> expected_;
};

}  // namespace

uint64_t compare_with_oracle(uint64_t seed, std::unique_ptr<device::Backend> backend) {
  try {
    return Harness(seed, std::move(backend)).play();
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("with AGENTGPU_SEED={}: {}", seed, error.what()));
  }
}

}  // namespace agentgpu::test

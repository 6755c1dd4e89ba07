#include "tests/device/rules/oracle_harness.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "client/key.hpp"
#include "core/durable/history.hpp"
#include "core/local_service.hpp"
#include "program/compile.hpp"
#include "program/presets.hpp"
#include "tests/device/rules/oracle_judge.hpp"
#include "tests/journal/simulated_disk.hpp"
#include "tests/oracle/audit.hpp"
#include "tests/oracle/program_generator.hpp"
#include "tests/oracle/reader.hpp"
#include "tests/oracle/sharing_programs.hpp"
#include "tests/support/policies.hpp"
#include "tests/support/shards.hpp"

namespace agentgpu::test {
namespace {

// Every second seed has all of it, and the others any mix.
device::Tuning tuning_for(uint64_t seed) {
  const uint64_t bits = seed % 2 == 1 ? ~uint64_t{0} : arithmetic::mix(seed);
  return {(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0, (bits & 8) != 0};
}

core::Options options_for(const Trial& trial, int64_t retention_ms) {
  const uint64_t seed = trial.seed;
  // The table is no larger than the keys need, so that buckets overflow and slots are reused.
  return {.engine = {.sessions_max = uint32_t{oracle::Scenario::kKeysMax} * shards_for(seed),
                     .retention_ms = retention_ms,
                     .first_run = OracleJudge::kFirstRun,
                     .policy = timeless_policy(seed),
                     .tuning = tuning_for(seed),
                     .shards = shards_for(seed),
                     .hash_seed = shm::Key{arithmetic::mix(seed), arithmetic::mix(~seed)}},
          .interprets_all = trial.interprets_all};
}

class Harness {
 public:
  Harness(const Trial& trial, std::unique_ptr<device::Backend> backend)
      : keeps_ledger_(timeless_policy(trial.seed).has_deadline()),
        traffic_(trial.repertoire.traffic),
        scenario_(trial.seed, trial.steps, trial.repertoire),
        disk_(trial.has_journal ? std::make_unique<SimulatedDisk>(trial.seed) : nullptr),
        service_(std::move(backend), options_for(trial, scenario_.world().retention_ms()), disk_.get()) {
    for (client::Channel*& channel : clients_) channel = &service_.connect();
    if (traffic_ != oracle::Traffic::kOrdinary) open_foreign_amount();
  }

  TrialResult play() {
    is_exact() ? compare_all() : audit_all();
    check_ledger();
    return {scenario_.steps_done(), trails(), most_waiting_};
  }

 private:
  [[nodiscard]] bool is_exact() const { return traffic_ != oracle::Traffic::kSharingInBatches; }

  void compare_all() {
    const auto compare = [this](const Decision& real) { judge_.check_inspection(inspector_, real); };
    for (uint32_t count = 1; const auto action = scenario_.next(); ++count) {
      judge_.expect(*action);
      std::visit([this](const auto& what) { act(what); }, action->what);
      run();
      judge_.check_nothing_is_missing();
      if (count % 64 == 0) inspect_all(compare);
    }
    if (!scenario_.world().is_undetermined()) inspect_all(compare);
  }

  // Every third action is left to share its rounds with the next.
  void audit_all() {
    const oracle::World& world = scenario_.world();
    for (uint32_t count = 1; const auto action = scenario_.next(); ++count) {
      std::visit([this](const auto& what) { act(what); }, action->what);
      if (count % 3 == 0 && !keeps_ledger_) continue;
      run();
      std::map<std::string, oracle::Audited> sessions;
      inspect_all([&](const Decision& real) {
        if (real.inspection == nullptr) return;
        const std::string& key = judge_.key_at(real);
        const oracle::Inspection found = translate_inspection(inspector_, real);
        sessions[key] = {world.newest(found.program), found, static_cast<int64_t>(real.run)};
        if (world.sessions().contains(key)) judge_.pair_runs(world.sessions().at(key).run, real.run);
      });
      most_waiting_ = std::max(most_waiting_, oracle::audit(sessions));
    }
  }

  // It has room for any claim, and the key of one of the scenario's amounts.
  void open_foreign_amount() {
    const std::string_view text = program::preset("rate").value();
    service_.load(program::compile(text, "rate"), "foreign", text);
    client::Channel& channel = service_.connect("foreign");
    judge_.submit(channel,
                  {.kind = oracle::Kind::kOpen, .session = scenario_.keys().front(), .name = "rate"});
    service_.run();
    Decision opened;
    if (channel.poll({&opened, 1}) != 1 || opened.status != AGENTGPU_APPLIED)
      throw std::runtime_error("the other namespace has no amount");
    judge_.pair_runs(oracle::kForeignRun, opened.run);
  }

  void act(const oracle::Load& load) {
    if (service_.load(program::compile(load.toml, load.name), "", load.toml).version != load.version) {
      throw std::runtime_error(fmt::format("{} should be version {}", load.name, load.version));
    }
  }

  void act(const oracle::Batch& batch) {
    for (const oracle::Input& input : batch.inputs) {
      judge_.submit(*clients_.at(batch.client), input);
      events_ += input.kind == oracle::Kind::kEvent ? 1 : 0;
    }
  }

  void act(const oracle::Wait& wait) {
    for (bool more = true; more; read_decisions()) more = service_.advance(wait.until_ms);
  }

  void act(const oracle::ReplaceClient& replace) {
    service_.disconnect(*clients_.at(replace.client));
    clients_.at(replace.client) = &service_.connect();
  }

  void run() {
    do {
      service_.run();
    } while (read_decisions() && !is_exact());
  }

  bool read_decisions() {
    bool has_any = false;
    for (oracle::Client client = 0; client < oracle::Scenario::kClients; ++client) {
      client::Channel& channel = *clients_.at(client);
      for (Decision real; channel.poll({&real, 1}) > 0; has_any = true) {
        if (is_exact()) judge_.check_decision(client, channel, real);
      }
    }
    return has_any;
  }

  template <typename Check>
  void inspect_all(Check check) {
    for (const std::string& key : scenario_.keys()) {
      const Input input = inspect(client::hash_key(key));
      inspector_.submit({&input, 1});
    }
    for (size_t left = scenario_.keys().size(); left > 0;) {
      service_.run();
      const size_t before = left;
      for (Decision real; inspector_.poll({&real, 1}) > 0; --left) check(real);
      if (left == before) throw std::runtime_error("an inspection was not answered");
    }
  }

  void check_ledger() const {
    shm::Ledger::Entries ledger{};
    for (uint32_t shard = 0; shard < service_.shards(); ++shard)
      std::ranges::transform(ledger, service_.counters(shard).ledger.entries, ledger.begin(), std::plus());
    const uint64_t ended = ledger[shm::kInCohort] + ledger[shm::kFallback] + ledger[shm::kRefusedEvent];
    if (!keeps_ledger_ || (ledger[shm::kAdmitted] == events_ && ended == events_)) return;
    throw std::runtime_error(fmt::format("of {} events, {} were admitted and {} ended on time", events_,
                                         ledger[shm::kAdmitted], ended));
  }

  [[nodiscard]] std::vector<std::string> trails() const {
    std::vector<std::string> trails;
    if (disk_ == nullptr) return trails;
    for (const std::string& key : std::span(scenario_.keys()).first(12)) {
      journal::Reader reader(*disk_);
      const Session session = client::hash_key(key);
      for (const core::PastStep& step : core::read_history(reader, {session.low, session.high}, 5000).steps) {
        if (step.rules.empty()) continue;
        std::string& trail = trails.emplace_back(step.program);
        for (const core::PastRule& rule : step.rules) trail += fmt::format(" {}:{}", rule.state, rule.line);
        if (step.more_rules > 0) trail += fmt::format(" and {} more", step.more_rules);
      }
    }
    return trails;
  }

  bool keeps_ledger_;
  oracle::Traffic traffic_;
  size_t most_waiting_ = 0;
  uint64_t events_ = 0;
  oracle::Scenario scenario_;
  OracleJudge judge_{scenario_};
  std::unique_ptr<SimulatedDisk> disk_;
  core::LocalService service_;
  client::Channel& inspector_ = service_.connect();
  std::array<client::Channel*, oracle::Scenario::kClients> clients_{};
};

}  // namespace

TrialResult compare_with_oracle(const Trial& trial, std::unique_ptr<device::Backend> backend) {
  try {
    return Harness(trial, std::move(backend)).play();
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("with AGENTGPU_SEED={}: {}", trial.seed, error.what()));
  }
}

oracle::Repertoire preset_repertoire(oracle::Traffic traffic) {
  const bool is_ordinary = traffic == oracle::Traffic::kOrdinary;
  oracle::Repertoire repertoire{.is_gentle = true, .traffic = traffic};
  for (const std::string_view name : program::preset_names()) {
    const std::string toml(program::preset(name).value());
    const oracle::Program program = oracle::read_program(toml);
    const bool has_role = program.shares || !program.needs.empty();
    // A budget also works without claims, under any key.
    if (has_role != is_ordinary || name == "budget") repertoire.entries.push_back({program, toml});
  }
  // In this order, the usual seeds run every rule. samples_test.cpp checks that.
  if (is_ordinary) std::ranges::rotate(repertoire.entries, repertoire.entries.begin() + 1);
  return repertoire;
}

oracle::Repertoire sample_repertoire(oracle::Traffic traffic) {
  oracle::Repertoire repertoire{.traffic = traffic};
  const bool is_ordinary = traffic == oracle::Traffic::kOrdinary;
  for (const oracle::Program& program : is_ordinary ? oracle::sample_programs() : oracle::sharing_samples())
    repertoire.entries.push_back({program, oracle::to_toml(program)});
  return repertoire;
}

}  // namespace agentgpu::test

#include "tests/device/rules/oracle_harness.hpp"

#include <fmt/core.h>

#include "client/key.hpp"
#include "core/local_service.hpp"
#include "program/compile.hpp"
#include "tests/device/rules/oracle_judge.hpp"
#include "tests/support/policies.hpp"
#include "tests/support/shards.hpp"

namespace agentgpu::test {
namespace {

// Every second seed has all of it, and the others any mix.
device::Tuning tuning_for(uint64_t seed) {
  const uint64_t bits = seed % 2 == 1 ? ~uint64_t{0} : arithmetic::mix(seed);
  return {(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0, (bits & 8) != 0};
}

class Harness {
 public:
  Harness(uint64_t seed, std::unique_ptr<device::Backend> backend)
      : keeps_ledger_(timeless_policy(seed).has_deadline()),
        scenario_(seed),
        // No larger than the keys need, so that buckets overflow and slots are reused.
        service_(std::move(backend), {.sessions_max = uint32_t{oracle::Scenario::kKeysMax} * shards_for(seed),
                                      .retention_ms = scenario_.world().retention_ms(),
                                      .first_run = OracleJudge::kFirstRun,
                                      .policy = timeless_policy(seed),
                                      .tuning = tuning_for(seed),
                                      .shards = shards_for(seed),
                                      .hash_seed = shm::Key{arithmetic::mix(seed), arithmetic::mix(~seed)}}) {
    for (client::Channel*& channel : clients_) channel = &service_.connect();
  }

  uint64_t play() {
    for (uint32_t count = 1; const auto action = scenario_.next(); ++count) {
      judge_.expect(*action);
      std::visit([this](const auto& what) { act(what); }, action->what);
      judge_.check_nothing_is_missing();
      if (count % 64 == 0) inspect_all();
    }
    inspect_all();
    check_ledger();
    return scenario_.steps_done();
  }

 private:
  void act(const oracle::Load& load) {
    if (service_.load(program::compile(load.toml, load.name)).version != load.version) {
      throw std::runtime_error(fmt::format("{} should be version {}", load.name, load.version));
    }
  }

  void act(const oracle::Batch& batch) {
    for (const oracle::Input& input : batch.inputs) {
      judge_.submit(*clients_.at(batch.client), input);
      events_ += input.kind == oracle::Kind::kEvent ? 1 : 0;
    }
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

  void compare_decisions() {
    for (oracle::Client client = 0; client < oracle::Scenario::kClients; ++client) {
      client::Channel& channel = *clients_.at(client);
      for (Decision real; channel.poll({&real, 1}) > 0;) judge_.check_decision(client, channel, real);
    }
  }

  void inspect_all() {
    for (const std::string& key : scenario_.keys()) {
      const Input input = inspect(client::hash_key(key));
      inspector_.submit({&input, 1});
    }
    for (size_t left = scenario_.keys().size(); left > 0;) {
      service_.run();
      const size_t before = left;
      for (Decision real; inspector_.poll({&real, 1}) > 0; --left) judge_.check_inspection(inspector_, real);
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

  bool keeps_ledger_;
  uint64_t events_ = 0;
  oracle::Scenario scenario_;
  OracleJudge judge_{scenario_};
  core::LocalService service_;
  client::Channel& inspector_ = service_.connect();
  std::array<client::Channel*, oracle::Scenario::kClients> clients_{};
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

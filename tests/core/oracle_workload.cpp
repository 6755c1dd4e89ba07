// A random scenario must get the oracle's decisions, each once, as if nothing ever crashed.
#include <set>

#include "client/key.hpp"
#include "tests/core/host.hpp"
#include "tests/device/rules/oracle_judge.hpp"

namespace agentgpu::test {
namespace {

constexpr uint64_t kSteps = 1500;
constexpr size_t kInspectionsAfterCrash = 24;
constexpr const char* kSpace = "oracle";

class OracleWorkload {
 public:
  OracleWorkload(uint64_t seed, Tally& tally)
      : rng_(seed),
        scenario_(seed, kSteps),
        host_(seed,
              {.sessions_max = oracle::Scenario::kKeysMax,
               .retention_ms = scenario_.world().retention_ms(),
               .first_run = OracleJudge::kFirstRun},
              tally) {
    for (oracle::Client client = 0; client < oracle::Scenario::kClients; ++client) connect(client);
  }

  void play() {
    while (const auto action = scenario_.next()) {
      const uint64_t life = host_.lives();
      judge_.expect(*action);
      std::visit([this](const auto& what) { act(what); }, action->what);
      host_.run();
      judge_.check_nothing_is_missing();
      if (host_.lives() == life) continue;
      if (rng_.percent(50)) inspect_each(rng_.sample(scenario_.keys(), kInspectionsAfterCrash));
      if (rng_.percent(10)) list_all();
    }
    host_.crash();
    host_.run();
    inspect_each(scenario_.keys());
    list_all();
  }

 private:
  void connect(oracle::Client client) {
    clients_.at(client) = &host_.connect(kSpace, [this, client](const Decision& decision) {
      judge_.check_decision(client, *clients_.at(client)->channel, decision);
    });
  }

  void act(const oracle::Load& load) {
    const uint32_t version = host_.load(kSpace, load.toml);
    require(version == load.version, "{} is version {}, not {}", load.name, version, load.version);
  }

  void act(const oracle::Batch& batch) {
    for (const oracle::Input& input : batch.inputs) judge_.submit(*clients_.at(batch.client)->channel, input);
  }

  void act(const oracle::Wait& wait) {
    while (host_.now_ms() < wait.until_ms) host_.advance(wait.until_ms);
  }

  void act(const oracle::ReplaceClient& replace) {
    if (rng_.percent(30)) host_.crash();
    host_.disconnect(*clients_.at(replace.client));
    connect(replace.client);
  }

  void inspect_each(const std::vector<std::string>& keys) {
    size_t answered = 0;
    inspector_.on_decision = [&](const Decision& decision) {
      judge_.check_inspection(*inspector_.channel, decision);
      ++answered;
    };
    for (const std::string& key : keys) {
      const Input input = inspect(client::hash_key(key));
      inspector_.channel->submit({&input, 1});
    }
    host_.run();
    require(answered == keys.size(), "{} inspections got {} answers", keys.size(), answered);
    inspector_.on_decision = unexpected;
  }

  // A cursor doesn't survive a restart, so the disk is sound meanwhile.
  void list_all() {
    std::multiset<std::string> listed;
    std::optional<uint64_t> cursor;
    inspector_.on_decision = [&](const Decision& decision) {
      if ((decision.flags & AGENTGPU_NOTICE) == 0) return void(cursor = decision.run);
      judge_.check_listed(*inspector_.channel, decision);
      listed.emplace(key_of(decision));
    };
    host_.without_faults([&] {
      while (cursor != 0) {
        inspector_.channel->submit_query({.cursor = std::exchange(cursor, {}).value_or(0), .limit = 50});
        host_.run();
        require(cursor.has_value(), "a page of a listing has no end");
      }
    });

    for (const auto& [key, session] : scenario_.world().sessions())
      require(listed.count(key) == 1, "{} is listed {} times", key, listed.count(key));
    inspector_.on_decision = unexpected;
  }

  static void unexpected(const Decision& /*decision*/) { require(false, "the inspector hears unasked"); }

  oracle::Rng rng_;
  oracle::Scenario scenario_;
  OracleJudge judge_{scenario_};
  Host host_;
  Peer& inspector_ = host_.connect(kSpace, unexpected);
  std::array<Peer*, oracle::Scenario::kClients> clients_{};
};

}  // namespace

void simulate_oracle(uint64_t seed, Tally& tally) { OracleWorkload(seed, tally).play(); }

}  // namespace agentgpu::test

// Puts a scenario's inputs in real rings, and compares what comes back with the oracle. Every difference is
// thrown as a std::runtime_error.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <utility>

#include "agentgpu/agentgpu.hpp"
#include "client/channel.hpp"
#include "tests/oracle/scenario.hpp"

namespace agentgpu::test {

// It keeps the engine's run numbers.
oracle::Inspection translate_inspection(const client::Channel& channel, const Decision& real);

class OracleJudge {
 public:
  static constexpr uint64_t kFirstRun = 1'000'000'000'000'000;

  explicit OracleJudge(const oracle::Scenario& scenario);

  void expect(const oracle::Action& action);
  void submit(client::Channel& channel, const oracle::Input& given) const;
  void check_decision(oracle::Client client, client::Channel& channel, const Decision& real);
  void check_nothing_is_missing();

  // Between actions.
  void check_inspection(const client::Channel& channel, const Decision& real) const;
  void check_listed(const client::Channel& channel, const Decision& real) const;

  // For runs whose opens it has not checked.
  void pair_runs(uint64_t model, uint64_t real);
  [[nodiscard]] const std::string& key_at(const Decision& real) const { return keys_.at(real.session.low); }

 private:
  [[nodiscard]] uint64_t real_run(uint64_t model) const;
  [[nodiscard]] int64_t real_value(int64_t value) const;
  uint64_t model_run(uint64_t real, uint64_t expected);
  [[nodiscard]] oracle::Decision translate(const client::Channel& channel, const Decision& real) const;

  const oracle::World& world_;
  std::map<uint64_t, std::string> keys_;
  std::map<uint64_t, uint64_t> real_runs_;
  std::map<uint64_t, uint64_t> model_runs_;
  std::map<std::pair<oracle::Client, std::string>, std::deque<oracle::Decision>> expected_;
};

}  // namespace agentgpu::test

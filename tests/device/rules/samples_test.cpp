// What the programs with compiled routes cover, and how much of them the oracle's scenarios reach.
#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "device/rules/bytecode.hpp"
#include "program/compile.hpp"
#include "program/native/compiled_programs.hpp"
#include "tests/device/rules/oracle_harness.hpp"

namespace agentgpu::test {
namespace {

// By the model alone, for the seeds that a team's test plays by default.
struct Reach {
  explicit Reach(const oracle::Repertoire& repertoire) { play(repertoire); }

  void play(const oracle::Repertoire& repertoire) {
    const bool is_ordinary = repertoire.traffic == oracle::Traffic::kOrdinary;
    for (uint64_t seed = 1; seed <= (is_ordinary ? 5 : 10); ++seed) {
      oracle::Scenario scenario(seed, is_ordinary ? oracle::Scenario::kUsualSteps : kSharingSteps,
                                repertoire);
      while (const auto action = scenario.next()) {
        for (const oracle::Delivery& delivery : action->expected) add(delivery.decision);
      }
      for (const auto& entry : repertoire.entries)
        add(*scenario.world().newest(entry.program.name), scenario.world().tally());
    }
  }

  void add(const oracle::Decision& decision) {
    reasons.insert(decision.reason);
    has_report |= decision.report.has_value();
  }

  void add(const oracle::Program& program, const oracle::Tally& tally) {
    const auto add_rules = [&](const std::string& place, const std::vector<oracle::Rule>& list) {
      for (size_t i = 0; i < list.size(); ++i)
        has_run[fmt::format("{}/{}/{}", program.name, place, i)] |= tally.rules_run.contains(&list[i]);
    };
    for (const oracle::State& state : program.states) add_rules(state.name, state.rules);
    add_rules("", program.rules);
    for (const oracle::Rule& rule : program.rules)
      has_global_stay |= rule.target.empty() && tally.rules_run.contains(&rule);
    for (size_t op = 0; op < oracle::kOpCount; ++op) evaluated[op] += tally.evaluated[op];
    granted_later += tally.granted_later;
  }

  [[nodiscard]] std::vector<std::string> rules_missed() const {
    std::vector<std::string> missed;
    for (const auto& [rule, is_reached] : has_run) {
      if (!is_reached) missed.push_back(rule);
    }
    return missed;
  }

  std::map<std::string, bool> has_run;  // By rule.
  std::set<oracle::Reason> reasons;
  oracle::OpCounts evaluated{};
  uint64_t granted_later = 0;
  bool has_report = false;
  bool has_global_stay = false;
};

TEST_CASE("the scenarios run every rule of every preset") {
  Reach reach(preset_repertoire());
  reach.play(preset_repertoire(oracle::Traffic::kSharing));
  CHECK(reach.has_run.size() > 70);
  CHECK(fmt::format("{}", fmt::join(reach.rules_missed(), " ")) == "");
}

TEST_CASE("the scenarios run most rules of the samples, with every operator and both faults") {
  const Reach reach(sample_repertoire());
  CHECK(reach.rules_missed().size() * 2 < reach.has_run.size());
  CHECK(std::ranges::min(reach.evaluated) > 100);
  CHECK(reach.reasons.contains(oracle::Reason::kTooManyMoves));
  CHECK(reach.reasons.contains(oracle::Reason::kTooManyCopies));
  CHECK(reach.has_report);
  CHECK(reach.has_global_stay);
}

TEST_CASE("the samples of sharing are compiled, and their claims have to wait") {
  const oracle::Repertoire repertoire = sample_repertoire(oracle::Traffic::kSharing);
  for (const auto& entry : repertoire.entries)
    CHECK(program::find_compiled(program::compile(entry.toml, entry.program.name)) != nullptr);
  const Reach reach(repertoire);
  CHECK(reach.rules_missed().size() * 2 < reach.has_run.size());
  CHECK(reach.granted_later > 200);
}

TEST_CASE("the samples are compiled, and have every instruction and every kind of record") {
  std::set<bytecode::Op> ops;
  std::set<std::pair<bool, bool>> records;  // Whether it has settings, and other vars.
  bool has_queue = false;
  for (const auto& entry : sample_repertoire().entries) {
    const program::Program program = program::compile(entry.toml, entry.program.name);
    CHECK(program::find_compiled(program) != nullptr);
    for (const program::Routine& routine : program.routines) {
      for (const int64_t word : std::span(routine.words).first(routine.instruction_count))
        ops.insert(bytecode::Instruction::from_word(word).op);
    }
    const size_t settings = program::setting_count(program);
    records.emplace(settings > 0, program.vars.size() > settings);
    has_queue |= std::ranges::any_of(program.states, [](const auto& state) { return !state.queue.empty(); });
  }
  CHECK(ops.size() == static_cast<size_t>(bytecode::Op::kRemain) + 1);
  CHECK(records.size() == 4);
  CHECK(has_queue);
}

}  // namespace
}  // namespace agentgpu::test

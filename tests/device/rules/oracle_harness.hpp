// Plays a seeded scenario through the real compiler, rings and scheduler, and compares it with the oracle.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "device/host/backend.hpp"
#include "tests/oracle/scenario.hpp"

namespace agentgpu::test {

inline constexpr uint64_t kSharingSteps = 2000;  // Of one scenario of amounts and claims.

struct Trial {
  uint64_t seed = 1;
  uint64_t steps = oracle::Scenario::kUsualSteps;
  oracle::Repertoire repertoire = {};
  bool interprets_all = false;
  bool has_journal = false;
};

struct TrialResult {
  uint64_t steps = 0;
  // With a journal: for each step of a few sessions, the rules that `history` says it ran.
  std::vector<std::string> trails = {};
  size_t most_waiting = 0;  // The most claims that an audit found waiting.
};

// Throws at the first difference or, for sharing in batches, at the first audit that fails.
TrialResult compare_with_oracle(const Trial& trial, std::unique_ptr<device::Backend> backend);

// The presets and the samples that suit the traffic, as the oracle reads them.
oracle::Repertoire preset_repertoire(oracle::Traffic traffic = oracle::Traffic::kOrdinary);
oracle::Repertoire sample_repertoire(oracle::Traffic traffic = oracle::Traffic::kOrdinary);

}  // namespace agentgpu::test

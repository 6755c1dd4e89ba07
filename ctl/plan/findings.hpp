// What `plan` finds out about a workload.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ctl/plan/corpus.hpp"
#include "ctl/plan/figures.hpp"
#include "ctl/plan/step_cost.hpp"

namespace agentgpu::ctl::plan {

struct Row : Figures {
  std::optional<uint32_t> onset_sessions;  // From this many on, P* is at least 1%.
};

struct RouteShares {
  std::string name;
  uint64_t events;
  Shares shares;  // Of this route's events.
};

enum class Verdict : uint8_t { kUnknown, kOneCore, kMoreCores, kTryGpu };
inline constexpr std::array kVerdictKeys{"unknown", "one_core", "more_cores", "try_gpu"};

struct Findings {
  std::vector<Row> rows;

  // The rest is of the row that suits a GPU best: of those with the most sessions, the highest in P*.
  Row best;
  Load load;
  std::vector<RouteShares> routes;  // Largest first.
  StepCost step_cost;
  std::optional<double> core_share;
  Verdict verdict;
};

Findings analyse(const Corpus& corpus, const LoadOptions& options, const Sweep& sweep);

// From a generated load that is just long enough to tell. None if that would be too large.
std::optional<Shares> sampled_shares(const Corpus& corpus, const Setting& setting, uint64_t seed);

}  // namespace agentgpu::ctl::plan

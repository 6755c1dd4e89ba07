// Scenarios that follow the model calls of a trace.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <random>
#include <stdexcept>

#include "ctl/demo/scenario.hpp"
#include "ctl/trace/trace.hpp"
#include "program/suggest.hpp"
#include "shm/limits.hpp"

namespace agentgpu::ctl::demo {
namespace {

using Outcome = ModelCall::Outcome;

// A trace has no tool arguments, so the signature stays 0: never a repeat.
ModelCall model_call(const trace::Call& row, const std::string& path) {
  const auto refuse = [&](std::string_view cause) {
    const std::string place = row.line == 0 ? path : fmt::format("{}:{}", path, row.line);
    throw std::runtime_error(fmt::format("{}: the route {} {}", place, program::quote(row.route), cause));
  };
  std::string route = row.route;
  for (char& c : route) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (route == "error") return {.outcome = Outcome::kFailure};

  const bool uses_tools = route.starts_with("tool:");
  if (!uses_tools && route != "final_or_text") refuse("is not error, final_or_text or tool:NAME");
  const uint32_t fewest = route == "tool:<multi>" ? 2 : uint32_t{uses_tools};
  const uint32_t tool_calls = row.tool_calls.value_or(fewest);
  if (uses_tools != (tool_calls > 0)) refuse(fmt::format("can't have {} tool calls", tool_calls));
  return {.tool_calls = tool_calls,
          .tokens = int64_t{row.input_tokens.value_or(0)} + row.output_tokens.value_or(0)};
}

// The agent did all that was recorded, so its budgets are set just beyond that.
Scenario scenario_of(const trace::Recording& recording, const std::string& path) {
  Scenario scenario;
  Settings& settings = scenario.settings;
  settings.max_steps = settings.max_attempts = std::ssize(recording.calls) + 1;
  settings.max_parallel = limits::kCopies;
  settings.max_tokens = 1;
  settings.turns = 0;
  for (const trace::Call& row : recording.calls) {
    const ModelCall& call = scenario.calls.emplace_back(model_call(row, path));
    settings.max_tokens += call.tokens;
    if (call.outcome == Outcome::kReply && call.tool_calls == 0) ++settings.turns;
  }

  // Unless it ends on a text reply, the last turn was never finished.
  ModelCall& last = scenario.calls.back();
  if (last.outcome == Outcome::kFailure) {
    last.outcome = Outcome::kPermanentFailure;
    ++settings.turns;
  } else if (last.tool_calls > 0) {
    last.tools = ModelCall::Tools::kNeverAnswer;
    ++settings.turns;
  }
  return scenario;
}

}  // namespace

std::vector<Scenario> recorded_scenarios(const std::string& path, uint64_t seed, size_t count_max) {
  const trace::Trace trace = trace::read({path});
  for (const std::string& note : trace.notes) fmt::print(stderr, "agentgpuctl: {}\n", note);
  std::vector<Scenario> scenarios;
  scenarios.reserve(trace.recordings.size());
  for (const trace::Recording& recording : trace.recordings)
    scenarios.push_back(scenario_of(recording, path));
  std::ranges::shuffle(scenarios, std::mt19937_64(seed));
  scenarios.resize(std::min(scenarios.size(), count_max));
  return scenarios;
}

}  // namespace agentgpu::ctl::demo

// Scenarios that are drawn from a seed.
#include <algorithm>
#include <array>
#include <random>

#include "ctl/demo/scenario.hpp"

namespace agentgpu::ctl::demo {
namespace {

using Outcome = ModelCall::Outcome;
using Stop = ModelCall::Stop;
using Tools = ModelCall::Tools;

// Enough for variety, and few enough that the clients' scripts stay in cache.
constexpr size_t kScenarios = 1000;
constexpr int64_t kShortTimeoutMs = 2;

class ScenarioGenerator {
 public:
  explicit ScenarioGenerator(uint64_t seed) : random_(seed) {}

  Scenario generate(size_t number) {
    constexpr std::array kKinds{&ScenarioGenerator::succeed,
                                &ScenarioGenerator::be_cancelled,
                                &ScenarioGenerator::fail,
                                &ScenarioGenerator::loop,
                                &ScenarioGenerator::spend_steps,
                                &ScenarioGenerator::spend_tokens,
                                &ScenarioGenerator::ask_too_much,
                                &ScenarioGenerator::meet_an_outage,
                                &ScenarioGenerator::be_cut_off,
                                &ScenarioGenerator::be_refused,
                                &ScenarioGenerator::spend_tool_calls,
                                &ScenarioGenerator::spend_money,
                                &ScenarioGenerator::have_no_time,
                                &ScenarioGenerator::drain_a_budget};
    scenario_ = {};
    const size_t kind = number < kKinds.size() ? number : chance(70) ? 0 : between(1, kKinds.size() - 1);
    (this->*kKinds[kind])();
    return std::move(scenario_);
  }

 private:
  // The standard's distributions differ between libraries, and a seed should not.
  uint32_t between(uint32_t least, uint32_t most) {
    return least + static_cast<uint32_t>(random_() % (most - least + 1));
  }
  bool chance(uint32_t percent) { return between(1, 100) <= percent; }

  ModelCall& reply(uint32_t tool_calls) {
    const uint32_t failures = chance(3) ? between(1, 2) : 0;
    for (uint32_t i = 0; i < failures; ++i) {
      scenario_.calls.push_back(
          {.outcome = Outcome::kFailure, .retry_after_ms = chance(30) ? between(2, 4) : 0});
    }
    ModelCall call{.tool_calls = tool_calls,
                   .tokens = between(200, 8000),
                   .cost = between(1, 40),
                   .signature = ++signature_};
    if (tool_calls > 0 && chance(10)) call.failed_tools = between(1, tool_calls);
    if (tool_calls > 1 && chance(10)) call.tools = Tools::kAnswerTwice;
    if (scenario_.settings.tool_timeout_ms == kShortTimeoutMs) call.tools = Tools::kAnswerLate;
    return scenario_.calls.emplace_back(call);
  }

  void use_tools(uint32_t replies) {
    for (uint32_t i = 0; i < replies; ++i)
      reply(chance(75) ? 1 : chance(99) ? between(2, 6) : between(60, 100));
  }

  void succeed() {
    if (chance(3)) scenario_.settings.tool_timeout_ms = kShortTimeoutMs;
    scenario_.settings.turns = chance(70) ? 1 : between(2, 4);
    for (int64_t turn = 0; turn < scenario_.settings.turns; ++turn) {
      use_tools(between(0, 10));
      reply(0);
    }
  }

  void be_cancelled() {
    use_tools(between(0, 6));
    if (chance(50)) reply(between(1, 3)).tools = Tools::kNeverAnswer;
  }

  void fail() {
    use_tools(between(0, 4));
    scenario_.settings.max_attempts = 3;
    scenario_.calls.insert(scenario_.calls.end(), 3,
                           {.outcome = chance(50) ? Outcome::kFailure : Outcome::kPermanentFailure});
  }

  void meet_an_outage() {
    scenario_.settings.model_timeout_ms = kShortTimeoutMs;
    scenario_.settings.max_attempts = between(1, 3);
    scenario_.calls.assign(scenario_.settings.max_attempts, {.outcome = Outcome::kSilence});
  }

  // The same tools again and again, or two sets of them in turn.
  void loop() {
    use_tools(between(0, 4));
    const uint32_t period = between(1, 2);
    for (uint32_t i = 0; i < period + scenario_.settings.max_repeats; ++i)
      reply(1).signature = -1 - int64_t{i % period};
  }

  void spend_steps() {
    const uint32_t steps = between(5, 20);
    scenario_.settings.max_steps = steps;
    use_tools(steps);
  }

  void spend_tokens() {
    use_tools(between(3, 12));
    int64_t tokens = 0;
    for (const ModelCall& call : scenario_.calls) tokens += call.tokens;
    scenario_.settings.max_tokens = tokens - between(0, 1);
  }

  void spend_tool_calls() {
    const uint32_t tool_calls = between(0, 8);
    scenario_.settings.max_tool_calls = tool_calls;
    use_tools(tool_calls + 1);
  }

  void spend_money() {
    use_tools(between(3, 12));
    int64_t cost = 0;
    for (const ModelCall& call : scenario_.calls) cost += call.cost;
    scenario_.settings.max_cost = cost - between(0, 1);
  }

  void have_no_time() { scenario_.settings.max_ms = 0; }

  void drain_a_budget() {
    use_tools(between(1, 6));
    scenario_.settings.reserve = 8000;
    scenario_.reservations = std::ssize(scenario_.calls);
  }

  void be_cut_off() {
    use_tools(between(0, 4));
    reply(between(0, 2)).stop = Stop::kCutOff;
  }

  void be_refused() { reply(0).stop = Stop::kRefusal; }

  void ask_too_much() {
    use_tools(between(0, 3));
    reply(between(129, 400));
  }

  std::mt19937_64 random_;
  Scenario scenario_;
  int64_t signature_ = 0;
};

}  // namespace

std::vector<Scenario> seeded_scenarios(uint64_t seed, size_t count_max) {
  ScenarioGenerator generator(seed);
  std::vector<Scenario> scenarios(std::min(count_max, kScenarios));
  for (size_t i = 0; i < scenarios.size(); ++i) scenarios[i] = generator.generate(i);
  return scenarios;
}

}  // namespace agentgpu::ctl::demo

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
constexpr size_t kStories = 1000;
constexpr int64_t kImpatientMs = 2;

class Author {
 public:
  explicit Author(uint64_t seed) : random_(seed) {}

  Story write(size_t number) {
    constexpr std::array kPlots{&Author::succeed,      &Author::be_cancelled,     &Author::fail,
                                &Author::loop,         &Author::spend_steps,      &Author::spend_tokens,
                                &Author::ask_too_much, &Author::meet_an_outage,   &Author::be_cut_off,
                                &Author::be_refused,   &Author::spend_tool_calls, &Author::spend_money,
                                &Author::have_no_time, &Author::drain_a_budget};
    story_ = {};
    const size_t plot = number < kPlots.size() ? number : chance(70) ? 0 : between(1, kPlots.size() - 1);
    (this->*kPlots[plot])();
    return std::move(story_);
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
      story_.calls.push_back(
          {.outcome = Outcome::kFailure, .retry_after_ms = chance(30) ? between(2, 4) : 0});
    }
    ModelCall call{.tool_calls = tool_calls,
                   .tokens = between(200, 8000),
                   .cost = between(1, 40),
                   .signature = ++signature_};
    if (tool_calls > 0 && chance(10)) call.failed_tools = between(1, tool_calls);
    if (tool_calls > 1 && chance(10)) call.tools = Tools::kAnswerTwice;
    if (story_.settings.tool_timeout_ms == kImpatientMs) call.tools = Tools::kAnswerLate;
    return story_.calls.emplace_back(call);
  }

  void use_tools(uint32_t replies) {
    for (uint32_t i = 0; i < replies; ++i)
      reply(chance(75) ? 1 : chance(99) ? between(2, 6) : between(60, 100));
  }

  void succeed() {
    if (chance(3)) story_.settings.tool_timeout_ms = kImpatientMs;
    story_.settings.turns = chance(70) ? 1 : between(2, 4);
    for (int64_t turn = 0; turn < story_.settings.turns; ++turn) {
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
    story_.settings.max_attempts = 3;
    story_.calls.insert(story_.calls.end(), 3,
                        {.outcome = chance(50) ? Outcome::kFailure : Outcome::kPermanentFailure});
  }

  void meet_an_outage() {
    story_.settings.model_timeout_ms = kImpatientMs;
    story_.settings.max_attempts = between(1, 3);
    story_.calls.assign(story_.settings.max_attempts, {.outcome = Outcome::kSilence});
  }

  // The same tools again and again, or two sets of them in turn.
  void loop() {
    use_tools(between(0, 4));
    const uint32_t period = between(1, 2);
    for (uint32_t i = 0; i < period + story_.settings.max_repeats; ++i)
      reply(1).signature = -1 - int64_t{i % period};
  }

  void spend_steps() {
    const uint32_t steps = between(5, 20);
    story_.settings.max_steps = steps;
    use_tools(steps);
  }

  void spend_tokens() {
    use_tools(between(3, 12));
    int64_t tokens = 0;
    for (const ModelCall& call : story_.calls) tokens += call.tokens;
    story_.settings.max_tokens = tokens - between(0, 1);
  }

  void spend_tool_calls() {
    const uint32_t tool_calls = between(0, 8);
    story_.settings.max_tool_calls = tool_calls;
    use_tools(tool_calls + 1);
  }

  void spend_money() {
    use_tools(between(3, 12));
    int64_t cost = 0;
    for (const ModelCall& call : story_.calls) cost += call.cost;
    story_.settings.max_cost = cost - between(0, 1);
  }

  void have_no_time() { story_.settings.max_ms = 0; }

  void drain_a_budget() {
    use_tools(between(1, 6));
    story_.settings.reserve = 8000;
    story_.reservations = std::ssize(story_.calls);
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
  Story story_;
  int64_t signature_ = 0;
};

}  // namespace

std::vector<Story> seeded_stories(uint64_t seed, size_t count_max) {
  Author author(seed);
  std::vector<Story> stories(std::min(count_max, kStories));
  for (size_t i = 0; i < stories.size(); ++i) stories[i] = author.write(i);
  return stories;
}

}  // namespace agentgpu::ctl::demo

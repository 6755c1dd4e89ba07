// The product's scheduler on either engine, with one client. The bodies are rules of a program.
#pragma once

#include <array>
#include <vector>

#include "perf/mechanisms/link.hpp"
#include "perf/mechanisms/mechanism.hpp"

namespace agentgpu::mechanisms {

// `path` is reported as a signed 32-bit number, so that a decision takes one slot.
inline constexpr int64_t kPathBias = int64_t{1} << 31;

inline std::string program_text() {
  constexpr std::string_view kModelBody =
      "hash = '(hash * 1103515245 + 12345) & 2147483647', tokens = 'tokens + (hash >> 20)', "
      "path = 'path * 2'";
  constexpr std::string_view kToolBody =
      "hash = '((hash ^ tokens) * 22695477 + 1) & 2147483647', cost = 'cost + (hash >> 24)', "
      "path = 'path * 2 + 1'";
  return fmt::format(R"(
name = "study"
start = "ready"
vars = {{ hash = 0, tokens = 0, cost = 0, path = 0, left = 0 }}
events = {{ reset = ["hash"], model = [], tool = [], chain = ["epochs"] }}

[states.ready]
report = {{ hash = "hash", tokens = "tokens", cost = "cost", path = "path - {bias}" }}
rules = [
  {{ on = "reset", set = {{ hash = "event.hash", tokens = 0, cost = 0, path = 0 }} }},
  {{ on = "model", set = {{ {model} }} }},
  {{ on = "tool", set = {{ {tool} }} }},
  {{ on = "chain", set = {{ left = "event.epochs" }} }},
  {{ when = "left > 0 && hash < 1073741824", set = {{ {model}, left = "left - 1" }}, goto = "ready" }},
  {{ when = "left > 0", set = {{ {tool}, left = "left - 1" }}, goto = "ready" }},
]
)",
                     fmt::arg("model", kModelBody), fmt::arg("tool", kToolBody), fmt::arg("bias", kPathBias));
}

enum class Launch { kOncePerTrial, kOncePerRound };

// A program can't look at other sessions. So for the predicate over all of them, the client counts the votes
// in each epoch's reports, and sends the next body as an event. For a session's own, one event starts all its
// moves.
class Scheduler final : public Mechanism {
 public:
  Scheduler(const Task& task, std::unique_ptr<device::Backend> backend, Launch launch, Predicate predicate)
      : setting_(task.setting()),
        launch_(launch),
        predicate_(predicate),
        link_(std::move(backend), setting_.sessions, program_text()),
        sessions_(task.start().size()) {
    for (uint32_t i = 0; i < setting_.sessions; ++i) {
      first_hashes_.push_back({link_.name("hash"), session_at(task.start().data(), i).hash});
    }
    resets_ = for_each_session([&](auto key, uint32_t i) {
      return event(key, link_.name("reset"), {&first_hashes_[i], 1});
    });
    chains_ = events("chain", {&epochs_, 1});
    bodies_ = {events("model"), events("tool")};
    exchange(for_each_session([&](auto key, uint32_t) { return open(key, link_.name("study")); }));
  }

  void begin_trial() override {
    if (launch_ == Launch::kOncePerTrial) link_.become_resident();
  }
  void end_trial() override {
    if (launch_ == Launch::kOncePerTrial) link_.leave();
  }

  void reset() override {
    exchange(resets_);
    launches_before_ = link_.launches();
  }

  void run() override {
    if (predicate_ == Predicate::kOwnSession) return exchange(chains_);
    for (uint32_t epoch = 0; epoch < setting_.epochs; ++epoch) exchange(bodies_[body_for(votes_)]);
  }

  const Sessions& result() override { return sessions_; }
  [[nodiscard]] uint32_t launches() const override { return link_.launches() - launches_before_; }

 private:
  using Inputs = std::vector<Input>;

  template <typename Make>
  [[nodiscard]] Inputs for_each_session(Make make) const {
    Inputs inputs;
    for (uint32_t i = 0; i < setting_.sessions; ++i) {
      inputs.emplace_back(make(agentgpu_session{i, 1}, i)).tag = i;
    }
    return inputs;
  }

  Inputs events(std::string_view text, std::span<const Value> fields = {}) {
    return for_each_session(
        [&, name = link_.name(text)](auto key, uint32_t) { return event(key, name, fields); });
  }

  void exchange(const Inputs& inputs) {
    votes_ = 0;
    link_.exchange(inputs, [this](const Decision& decision) {
      if ((decision.flags & AGENTGPU_REPORT) == 0 || decision.tag >= setting_.sessions) {
        throw std::runtime_error(fmt::format("session {} gave no report, but status {} and reason {}",
                                             decision.tag, decision.status, decision.reason));
      }
      const auto word = [&](size_t i, int64_t bias = 0) {
        return static_cast<uint32_t>(decision.values[i] + bias);
      };
      put_session(sessions_.data(), decision.tag, {word(0), word(1), word(2), word(3, kPathBias)});
      votes_ += vote(word(0));
    });
  }

  Setting setting_;
  Launch launch_;
  Predicate predicate_;
  Link link_;
  Value epochs_{link_.name("epochs"), setting_.epochs};
  std::vector<Value> first_hashes_;
  Inputs resets_;
  Inputs chains_;
  std::array<Inputs, 2> bodies_;
  Sessions sessions_;
  uint32_t votes_ = 0;
  uint32_t launches_before_ = 0;
};

}  // namespace agentgpu::mechanisms

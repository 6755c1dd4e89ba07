// A service with the test programs loaded, and short ways to talk to it.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string>
#include <vector>

#include "agentgpu/agentgpu.hpp"
#include "local/service.hpp"
#include "program/compile.hpp"
#include "tests/support/backends.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::test {

using client::Channel;

class Rig : public local::Service {
 public:
  using Values = std::initializer_list<std::pair<const char*, int64_t>>;

  explicit Rig(TeamKind team, const device::Settings& settings = {.sessions_max = 20'000})
      : Service(make_backend(team), settings) {
    load(kCounter);
    load(kTicker);
  }

  void load(std::string_view text) { Service::load(program::compile(text, "test.toml")); }

  static bool submit(Channel& channel, Input input, const char* name = "", Values values = {}) {
    std::vector<Value> named;
    for (const auto& [value_name, value] : values) named.push_back({channel.find_name(value_name), value});
    input.name = channel.find_name(name);
    input.values = named.data();
    input.value_count = static_cast<uint32_t>(named.size());
    return channel.submit({&input, 1}) == 1;
  }
  static bool open(Channel& channel, uint64_t id, const char* program, Values vars = {}) {
    return submit(channel, agentgpu::open({id, 0}, 0), program, vars);
  }
  static bool send(Channel& channel, uint64_t id, const char* name, Values fields = {}) {
    return submit(channel, event({id, 0}, 0), name, fields);
  }

  // Runs and reads until nothing more comes.
  std::vector<Decision> drain(Channel& channel) {
    std::vector<Decision> decisions;
    size_t before = 0;
    do {
      before = decisions.size();
      run();
      for (Decision decision{}; channel.poll({&decision, 1}) > 0;) decisions.push_back(decision);
    } while (decisions.size() > before);
    return decisions;
  }

  Decision only(Channel& channel) {
    const std::vector<Decision> decisions = drain(channel);
    REQUIRE(decisions.size() == 1);
    return decisions[0];
  }

  void pass(int64_t ms) {
    for (const int64_t until_ms = now_ms() + ms; advance(until_ms);) {
    }
  }

  [[nodiscard]] uint64_t total(shm::Counter counter) const { return counters().totals.at(counter); }
};

template <typename Test>
void on_every_team(Test test) {
  for (const TeamKind team : kTeams) {
    CAPTURE(static_cast<int>(team));
    test(team);
  }
}

}  // namespace agentgpu::test

// A service with the test programs loaded, and short ways to talk to it.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string>
#include <vector>

#include "agentgpu/agentgpu.hpp"
#include "client/key.hpp"
#include "core/local_service.hpp"
#include "program/compile.hpp"
#include "tests/device/programs.hpp"
#include "tests/support/backends.hpp"
#include "tests/support/programs.hpp"
#include "tests/support/shards.hpp"

namespace agentgpu::test {

using client::Channel;

// A decision, with a copy of the key that lasts beyond the next poll.
struct Heard : Decision {
  [[nodiscard]] bool has(uint16_t flag) const { return (flags & flag) != 0; }

  std::string key_text;
};

// Inputs by their names' text. A session is a number here, unless it has a key.
struct Phrases {
  using Values = std::initializer_list<std::pair<const char*, int64_t>>;

  static bool submit(Channel& channel, Input input, const char* name = "", Values values = {}) {
    std::vector<Value> named;
    for (const auto& [value_name, value] : values) named.push_back({channel.find_name(value_name), value});
    input.name = channel.find_name(name);
    input.values = named.data();
    input.value_count = static_cast<uint32_t>(named.size());
    return channel.submit({&input, 1}) == 1;
  }
  static bool open(Channel& channel, uint64_t id, const char* program, Values vars = {}) {
    return submit(channel, agentgpu::open(Session{id, 0}, 0), program, vars);
  }
  static bool open_key(Channel& channel, std::string_view key, const char* program, Values vars = {}) {
    Input input = agentgpu::open(client::hash_key(key), 0);
    input.key = key.data();
    input.key_bytes = static_cast<decltype(input.key_bytes)>(key.size());
    return submit(channel, input, program, vars);
  }
  static bool send(Channel& channel, uint64_t id, const char* name, Values fields = {}) {
    return submit(channel, event({id, 0}, 0), name, fields);
  }
  static bool serve(Channel& channel, const char* queue, uint32_t capacity) {
    return submit(channel, agentgpu::serve(0, capacity), queue);
  }
  // Answers a call of `jobs`.
  static bool finish_job(Channel& worker, const Decision& job, int64_t value = 1) {
    return submit(worker, answer(job, 0), "done", {{"value", value}});
  }
};

// For a `Runner` with a `run()`.
template <typename Runner>
class Conversation : public Phrases {
 public:
  // Runs and reads until nothing more comes.
  std::vector<Heard> drain(Channel& channel) {
    std::vector<Heard> heard;
    size_t before = 0;
    do {
      before = heard.size();
      static_cast<Runner*>(this)->run();
      for (Decision decision{}; channel.poll({&decision, 1}) > 0;) {
        heard.push_back({decision, std::string(std::string_view(decision.key, decision.key_bytes))});
      }
    } while (heard.size() > before);
    return heard;
  }

  Heard only(Channel& channel) {
    const std::vector<Heard> heard = drain(channel);
    REQUIRE(heard.size() == 1);
    return heard[0];
  }

  Heard ask(Channel& channel, const Input& input, const char* name = "", Values values = {}) {
    REQUIRE(submit(channel, input, name, values));
    return only(channel);
  }

  // The copies that a worker gets. All of its own inputs must have been applied.
  std::vector<Heard> jobs_of(Channel& worker) {
    std::vector<Heard> heard = drain(worker);
    for (const Heard& one : heard) REQUIRE(one.status == AGENTGPU_APPLIED);
    std::erase_if(heard, [](const Heard& one) { return !one.has(AGENTGPU_WORK); });
    return heard;
  }

  // Calls `after_page` between pages.
  template <typename AfterPage = void (*)()>
  std::vector<Heard> list(
      Channel& channel, bool ownerless = false, AfterPage after_page = [] {}) {
    std::vector<Heard> listed;
    for (uint64_t cursor = 0;; after_page()) {
      REQUIRE(channel.submit_query({.is_ownerless = ownerless, .cursor = cursor, .limit = 60}));
      const std::vector<Heard> page = drain(channel);
      REQUIRE(std::ranges::count_if(page, [](const Heard& one) { return !one.has(AGENTGPU_NOTICE); }) == 1);
      REQUIRE(page.back().status == AGENTGPU_APPLIED);
      listed.insert(listed.end(), page.begin(), page.end() - 1);
      cursor = page.back().run;
      if (cursor == 0) return listed;
    }
  }

 private:
  friend Runner;
  Conversation() = default;
};

class Rig : public core::LocalService, public Conversation<Rig> {
 public:
  explicit Rig(TeamKind team,
               const device::Settings& settings = {.sessions_max = 20'000, .shards = usual_shards()})
      : LocalService(make_backend(team), settings) {
    load(kCounter);
    load(kTicker);
  }
  // Loads nothing.
  Rig(const core::Options& options, TeamKind team, journal::Disk* disk = nullptr)
      : LocalService(make_backend(team), options, disk) {}

  program::Loaded load(std::string_view text, const std::string& space = "") {
    return LocalService::load(program::compile(text, "test.toml"), space, text);
  }

  void pass(int64_t ms) {
    for (const int64_t until_ms = now_ms() + ms; advance(until_ms);) {
    }
  }

  [[nodiscard]] uint64_t total(shm::Counter counter) const {
    uint64_t sum = 0;
    for (uint32_t shard = 0; shard < shards(); ++shard) sum += counters(shard).totals.at(counter);
    return sum;
  }
};

inline Input telling_close(Input input, uint32_t tag = 0) {
  input.flags |= AGENTGPU_TELL_CLOSE;
  input.tag = tag;
  return input;
}

inline std::string state_of(const Channel& channel, const Decision& decision) {
  return channel.name_text(decision.state);
}

template <typename Test>
void on_every_team(Test test) {
  for (const TeamKind team : teams()) {
    CAPTURE(static_cast<int>(team));
    test(team);
  }
}

}  // namespace agentgpu::test

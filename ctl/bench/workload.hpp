// Many agents that each drive a session of `tool_loop`, and check every decision.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "agentgpu/agentgpu.hpp"
#include "ctl/bench/figures.hpp"
#include "ctl/bench/script.hpp"

namespace agentgpu::bench {

// Once this is set, every method but `Workload::close` fails as soon as nothing is in flight. A signal
// handler may set it.
inline std::atomic<int> stop_signal = 0;

// `Server` is `agentgpu::Client`, or anything else with its `name`, `text`, `submit`, `poll` and `wait`.
// A wrong decision throws, but only when the rest are in, so that `close` still works afterwards.
template <typename Server>
class Workload {
 public:
  Workload(Server& server, uint32_t sessions, Pace pace = kMemoryPace)
      : server_(server), pace_(pace), agents_(sessions) {
    for (size_t state = 0; state < kVocabulary.size(); ++state) {
      const Vocabulary& words = kVocabulary[state];
      names_[state] = {.state = server.name(words.state),
                       .event = server.name(words.event),
                       .first_field = words.first_field ? server.name(words.first_field) : Name{0}};
    }
    const Name tool_calls = server.name("tool_calls");
    const Name signature = server.name("signature");
    fields_.fill({Value{}, Value{tool_calls, 0}, Value{signature, 0}});
  }

  // The agents are walked in order, which is cheap for the client. They are opened in a random order,
  // so the same walk jumps all over the server's table.
  // Their keys begin with `prefix`.
  void open(Timers timers = {}, uint32_t prefix = std::random_device()()) {
    std::vector<Value> settings;
    for (const auto& [var, value] : settings_with(timers)) settings.push_back({server_.name(var), value});
    const Name program = server_.name(kProgram);

    const auto add_open = [&](uint32_t tag) {
      const Input input = agentgpu::open(write_key(keys_[batch_size_], prefix, tag), program, settings);
      agents_[tag] = {.session = input.session, .call = 1, .at = kAskingModel};
      add(tag) = tagged(input, tag);
    };
    const std::vector<uint32_t> order = shuffled(size());
    for_each_agent([&](uint32_t i) { add_open(order[i]); },
                   [&](Agent& agent, const Decision& decision) { check_open(agent, decision); });

    // In lockstep, all would send the same event at once, which would make the cohorts unrealistically large.
    const auto add_some = [&](uint32_t tag) {
      if (random() >> 63) add_event(tag);
    };
    for_each_agent(add_some, checker());
  }

  Rate measure_rate(double seconds) {
    const uint64_t answered_before = answered_;
    const int64_t start_ns = shm::monotonic_ns();
    waited_ns_ = 0;
    const auto fill = [&] {
      // A session has one event in flight at most, which matters only when there are few.
      while (batch_size_ < kBatch && !agents_[cursor_].awaited) add_event(advance());
      return shm::monotonic_ns() < start_ns + to_ns(seconds);
    };
    stream(fill, checker());
    return {.events = answered_ - answered_before,
            .elapsed_ns = shm::monotonic_ns() - start_ns,
            .waited_ns = waited_ns_};
  }

  RoundTrip measure_round_trip(double seconds) {
    const auto prepare = [&] {
      throw_if_failed();
      add_event(advance());
    };
    const RoundTrip round_trip = time_round_trips(seconds, prepare, [&] { drain<false>(checker()); });
    throw_if_failed();
    return round_trip;
  }

  RoundTrip measure_arrivals(std::vector<int64_t> times_ns) {
    size_t added = 0;
    const auto add_due = [&](uint32_t count) {
      const size_t added_before = added;
      for (; added - added_before < count && batch_size_ < kBatch && !agents_[cursor_].awaited; ++added) {
        add_event(advance());
      }
      send();
      return added - added_before;
    };
    const auto collect = [&](std::vector<size_t>& answered) {
      if (pace_.spins_max == 0) std::this_thread::yield();  // It can't wait, as more events come due.
      take(server_.poll(decisions_), [&](const Agent& agent, const Decision& decision) {
        check(agent, decision);
        // The cursor never passes an awaited agent, so it is less than one lap ahead.
        answered.push_back(added - (cursor_ - decision.tag + (cursor_ > decision.tag ? 0 : size())));
      });
    };
    const RoundTrip latency = time_arrivals(std::move(times_ns), add_due, collect);
    throw_if_failed();
    return latency;
  }

  // Sends each session one event, whose decision is right only if the session is where it was left.
  void step_all() {
    for_each_agent([&](uint32_t tag) { add_event(tag); }, checker());
  }

  // Closes every session that was opened.
  void close() {
    closing_ = true;
    const auto add_close = [&](uint32_t tag) {
      if (agents_[tag].run != 0) add(tag) = tagged(agentgpu::close(agents_[tag].session), tag);
    };
    for_each_agent(add_close, [&](Agent& agent, const Decision& decision) {
      if (decision.status != AGENTGPU_APPLIED) fail("a close was not applied", decision);
      agent.run = 0;
    });
  }

  // The one that `step_all` ends with.
  [[nodiscard]] Session last_session() const { return agents_.back().session; }

 private:
  struct Agent {
    Session session{};
    uint64_t run = 0;   // 0 while the session is not open.
    uint32_t call = 0;  // These two already count the event in flight.
    Position at;
    bool awaited = false;
  };
  static_assert(sizeof(Agent) == 32);

  struct Names {
    Name state;
    Name event;
    Name first_field;
  };

  static constexpr std::chrono::seconds kPatience{10};

  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(agents_.size()); }

  uint32_t advance() { return std::exchange(cursor_, cursor_ + 1 == size() ? 0 : cursor_ + 1); }

  uint64_t random() { return next_random(random_); }

  static Input tagged(Input input, uint32_t tag) {
    input.tag = tag;
    return input;
  }

  Input& add(uint32_t tag) {
    agents_[tag].awaited = true;
    return batch_[batch_size_++];
  }

  void add_event(uint32_t tag) {
    Agent& agent = agents_[tag];
    const uint64_t bits = random();
    const Move& move = move_from(agent.at, static_cast<uint32_t>(bits >> 60));
    const Names& names = names_[agent.at.state];

    auto& fields = fields_[batch_size_];
    fields[0] = {names.first_field, move.first_value};
    fields[1].value = move.tool_calls;
    fields[2].value = static_cast<int64_t>(bits << 4 >> 18);  // 46 bits, so that the event fits one slot.
    add(tag) = {.session = agent.session,
                .run = agent.run,
                .seq = 0,
                .values = fields.data(),
                .key = nullptr,
                .key_bytes = 0,
                .value_count = move.field_count,
                .tag = tag,
                .call = agent.call * uint32_t{move.answers_call},
                .index = agent.at.next_index,
                .name = names.event,
                .kind = AGENTGPU_EVENT,
                .flags = 0};
    agent.at = move.to;
    agent.call += uint32_t{move.to.copies != 0};
  }

  // Free of branches but the last, for the same reason as the table of moves.
  void check(const Agent& agent, const Decision& decision) {
    const auto calls = uint32_t{agent.at.copies != 0};
    const uint64_t wrong = (decision.status ^ AGENTGPU_APPLIED) | (decision.flags ^ (calls * AGENTGPU_CALL)) |
                           (decision.state ^ names_[agent.at.state].state) | (decision.run ^ agent.run) |
                           (calls * ((decision.call ^ agent.call) | (decision.count ^ agent.at.copies)));
    if (wrong != 0) [[unlikely]] {
      fail_expecting(agent, decision);
    }
  }

  auto checker() {
    return [this](const Agent& agent, const Decision& decision) { check(agent, decision); };
  }

  void check_open(Agent& agent, const Decision& decision) {
    if (decision.status == AGENTGPU_APPLIED) {
      agent.run = decision.run;
      ++opened_;
    }
    if (decision.reason == AGENTGPU_REASON_TABLE_FULL || decision.reason == AGENTGPU_REASON_OVER_QUOTA) {
      shortage_ = decision.reason;
    } else {
      check(agent, decision);
    }
    if (shortage_ != 0) fail_for_room();  // Again for each, since a refusal can overtake earlier opens.
  }

  [[gnu::cold]] void fail_for_room() {
    const bool is_quota = shortage_ == AGENTGPU_REASON_OVER_QUOTA;
    failure_ = fmt::format(
        "the {} was full after {} of {} sessions; lower --sessions, or start agentgpud with a higher {}",
        is_quota ? "namespace's quota" : "session table", opened_, size(),
        is_quota ? "--quota-sessions" : "--max-sessions");
  }

  [[gnu::cold]] void fail_expecting(const Agent& agent, const Decision& decision) {
    const std::string call =
        agent.at.copies == 0 ? "no call" : fmt::format("call {}, count {}", agent.call, agent.at.copies);
    fail(fmt::format("expected applied, run {}, state '{}', {}", agent.run, kVocabulary[agent.at.state].state,
                     call),
         decision);
  }

  [[gnu::cold]] void fail(std::string_view what, const Decision& got) {
    if (!failure_.empty()) return;
    const std::string reason = got.reason == 0 ? "" : fmt::format(" ({})", agentgpu_reason_text(got.reason));
    failure_ = fmt::format(
        "wrong decision for session {}: {}; got {}{}, run {}, state '{}', call {}, count {}, "
        "flags {:#x}",
        got.tag, what, agentgpu_status_text(got.status), reason, got.run, server_.text(got.state), got.call,
        got.count, got.flags);
  }

  [[nodiscard]] bool must_stop() const { return !closing_ && (!failure_.empty() || stop_signal != 0); }

  void throw_if_failed() {
    if (!failure_.empty()) throw std::runtime_error(std::exchange(failure_, {}));
    if (must_stop()) throw std::runtime_error("interrupted");
  }

  // Submits what fits of the batch, and returns whether that was all of it.
  bool send() {
    if (batch_sent_ < batch_size_) {
      const size_t count =
          server_.submit(std::span<const Input>(&batch_[batch_sent_], batch_size_ - batch_sent_));
      batch_sent_ += count;
      submitted_ += count;
    }
    if (batch_sent_ < batch_size_) return false;
    batch_sent_ = batch_size_ = 0;
    return true;
  }

  std::span<Decision> await_decisions() {
    for (uint32_t spin = 0; spin < pace_.spins_max; ++spin) {
      if (const auto decisions = server_.poll(decisions_); !decisions.empty()) return decisions;
      shm::relax();  // The two cores may be threads of one.
    }
    if (const auto decisions = server_.wait(decisions_, kPatience); !decisions.empty()) return decisions;
    throw Error(AGENTGPU_ERROR_CLOSED, "the server has stopped answering");
  }

  std::span<Decision> await_and_count_time() {
    if (const auto decisions = server_.poll(decisions_); !decisions.empty()) return decisions;
    const int64_t start_ns = shm::monotonic_ns();
    const auto decisions = await_decisions();
    waited_ns_ += shm::monotonic_ns() - start_ns;
    return decisions;
  }

  // A round trip must not pay for the clock that counts the waiting.
  template <bool CountsTime = true, typename Check>
  void receive(Check check_one) {
    if (answered_ == submitted_) return;  // A ring can be full for a moment after its last decision.
    take(CountsTime ? await_and_count_time() : await_decisions(), check_one);
  }

  template <typename Check>
  void take(std::span<const Decision> decisions, Check check_one) {
    size_t answers = 0;
    for (const Decision& decision : decisions) {
      if (decision.tag >= size() || !agents_[decision.tag].awaited || (decision.flags & AGENTGPU_NOTICE)) {
        fail("none was awaited", decision);
        continue;
      }
      Agent& agent = agents_[decision.tag];
      agent.awaited = false;
      ++answers;
      check_one(agent, decision);
    }
    answered_ += answers;
  }

  template <bool CountsTime = true, typename Check>
  void drain(Check check_one) {
    while (!send() || answered_ < submitted_) receive<CountsTime>(check_one);
  }

  // Keeps the pipeline full. `fill` adds up to a batch of inputs, and returns whether more will follow.
  template <typename Fill, typename Check>
  void stream(Fill fill, Check check_one) {
    for (bool more = true; more && !must_stop();) {
      more = fill();
      if (batch_size_ == 0) receive(check_one);
      while (!send() || submitted_ - answered_ > pace_.in_flight_max - kBatch) receive(check_one);
    }
    drain(check_one);
    throw_if_failed();
  }

  // `visit` gets each number below `size()` once, and adds one input or none.
  template <typename Visit, typename Check>
  void for_each_agent(Visit visit, Check check_one) {
    uint32_t next = 0;
    const auto fill = [&] {
      while (batch_size_ < kBatch && next < size()) visit(next++);
      return next < size();
    };
    stream(fill, check_one);
  }

  Server& server_;
  Pace pace_;
  std::vector<Agent> agents_;  // An input's tag is its agent's place here.
  std::array<Names, kVocabulary.size()> names_{};
  uint32_t cursor_ = 0;
  uint32_t opened_ = 0;
  uint8_t shortage_ = 0;  // The reason why an open found no room.
  uint64_t random_ = kSeed;
  uint64_t submitted_ = 0;
  uint64_t answered_ = 0;
  int64_t waited_ns_ = 0;
  bool closing_ = false;
  std::string failure_;  // The first one.

  size_t batch_size_ = 0;
  size_t batch_sent_ = 0;
  std::array<Input, kBatch> batch_{};
  std::array<std::array<Value, 3>, kBatch> fields_{};
  std::array<KeyText, kBatch> keys_{};
  std::array<Decision, 64> decisions_{};  // Few enough to stay in the first-level cache.
};

}  // namespace agentgpu::bench

// The benchmark's load: many agents that live through one session after another, and check every decision.
//
// Every input counts as an event: an open, a reply, a tool's result, a user's message, or a close.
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
#include "ctl/bench/player.hpp"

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
      : server_(server), pace_(pace), player_(server), agents_(sessions) {
    fields_.fill(player_.named_fields());
  }

  // The agents are walked in order, which is cheap for the client. Their sessions are opened in a random
  // order, so the same walk jumps all over the server's table. These first ones are of all ages.
  // The keys contain `prefix`.
  void open(Timers timers = {}, uint32_t prefix = std::random_device()()) {
    player_.configure(timers, prefix);
    const std::vector<uint32_t> order = shuffled(size());
    for_each_agent([&](uint32_t i) {
      add(order[i], player_.open_in_mid_life(agents_[order[i]], openings_[batch_size_]));
    });

    // Under a steady load, only half of the sessions wait for the model.
    uint64_t random = kSeed;
    for_each_agent([&](uint32_t tag) {
      if (next_random(random) >> 63) add_event(tag);
    });
    replace_ended();
  }

  Rate measure_rate(double seconds) {
    const uint64_t answered_before = answered_;
    const uint64_t lives_before = lives_;
    const int64_t start_ns = shm::monotonic_ns();
    waited_ns_ = 0;
    stream([&] {
      add_next(kBatch);
      return shm::monotonic_ns() < start_ns + to_ns(seconds);
    });
    replace_ended();
    return {.events = answered_ - answered_before,
            .lives = lives_ - lives_before,
            .elapsed_ns = shm::monotonic_ns() - start_ns,
            .waited_ns = waited_ns_};
  }

  RoundTrip measure_round_trip(double seconds) {
    const auto prepare = [&] {
      throw_if_failed();
      add_next(1);
    };
    const RoundTrip round_trip = time_round_trips(seconds, prepare, [&] { drain<false>(); });
    replace_ended();
    return round_trip;
  }

  RoundTrip measure_arrivals(std::vector<int64_t> times_ns) {
    uint32_t added = 0;
    const auto add_due = [&](uint32_t count) {
      if (in_flight() == 0) throw_if_failed();
      const size_t first = batch_size_;
      if (!must_stop()) add_next(count);
      for (size_t i = first; i < batch_size_; ++i) agents_[batch_[i].tag].arrival = added++;
      const size_t taken = batch_size_ - first;
      send();
      return taken;
    };
    const auto collect = [&](std::vector<size_t>& answered) {
      if (pace_.spins_max == 0) std::this_thread::yield();  // It can't wait, as more events come due.
      take(server_.poll(decisions_), [&](const Agent& agent) { answered.push_back(agent.arrival); });
    };
    const RoundTrip latency = time_arrivals(std::move(times_ns), add_due, collect);
    replace_ended();
    return latency;
  }

  // Sends each agent's session one reply, result or message, whose decision is right only if the session is
  // where it was left. It first replaces the sessions that the last call ended.
  void step_all() {
    replace_ended();
    for_each_agent([&](uint32_t tag) { add_event(tag); });
  }

  // The load of `measure_rate`, for about so many inputs.
  void stream_inputs(uint64_t count) {
    stream([&, end = submitted_ + count] {
      add_next(kBatch);
      return submitted_ < end;
    });
  }

  // Closes the sessions that have ended, and opens as many.
  void replace_ended() {
    throw_if_failed();
    while (!ended_.empty() || !vacant_.empty()) {
      stream([&] {
        add_follow_ups(kBatch);
        return !ended_.empty() || !vacant_.empty();
      });
    }
  }

  // Closes every session that is open.
  void close() {
    closing_ = true;
    for_each_agent([&](uint32_t tag) {
      if (agents_[tag].phase != Agent::kVacant) add(tag, Player::close(agents_[tag]));
    });
  }

  // The one that `step_all` ends with.
  [[nodiscard]] Session last_session() const { return agents_.back().session; }

 private:
  static constexpr std::chrono::seconds kPatience{10};
  static constexpr uint32_t kAgentsAhead = 128;

  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(agents_.size()); }
  [[nodiscard]] uint64_t in_flight() const { return submitted_ - answered_ + batch_size_ - batch_sent_; }

  void add(uint32_t tag, const Input& input) {
    batch_[batch_size_] = input;
    batch_[batch_size_++].tag = tag;
  }

  void add_event(uint32_t tag) { add(tag, player_.next_event(agents_[tag], fields_[batch_size_])); }

  // As in Python, a session is closed as soon as its result is in. The next one opens only after that,
  // so that there are never more than `size()`.
  void add_follow_ups(size_t end) {
    for (; batch_size_ < end && !vacant_.empty(); vacant_.pop_back())
      add(vacant_.back(), player_.open_new(agents_[vacant_.back()], openings_[batch_size_]));
    for (; batch_size_ < end && !ended_.empty(); ended_.pop_back())
      add(ended_.back(), Player::close(agents_[ended_.back()]));
  }

  // Adds up to `count` inputs. It stops at an agent that is busy, which matters only when there are few.
  void add_next(size_t count) {
    const size_t end = std::min<size_t>(batch_size_ + count, kBatch);
    add_follow_ups(end);
    // It ends at the last agent too, which keeps the loop simple.
    const std::span ahead =
        std::span(agents_).subspan(cursor_, std::min<size_t>(end - batch_size_, size() - cursor_));
    size_t at = batch_size_;
    uint32_t tag = cursor_;
    for (Agent& agent : ahead) {
      if (agent.phase != Agent::kIdle) break;
      __builtin_prefetch(&agents_[std::min(tag + kAgentsAhead, size() - 1)], 1);
      batch_[at] = player_.next_event(agent, fields_[at]);
      batch_[at++].tag = tag++;
    }
    batch_size_ = at;
    cursor_ = tag == size() ? 0 : tag;
  }

  // For all but a right decision in mid-life. Returns whether the agent awaited one.
  [[gnu::noinline]] bool take_other(Agent& agent, const Decision& decision) {
    switch (agent.phase) {
      case Agent::kAwaitsEvent:
        if (!player_.is_right_ending(agent, decision)) fail(player_.expectation(agent), decision);
        agent.phase = Agent::kEnded;
        ended_.push_back(decision.tag);
        ++lives_;
        return true;
      case Agent::kAwaitsClose:
        if (!Player::is_right_close(agent, decision)) fail("expected a close", decision);
        agent.phase = Agent::kVacant;
        if (!closing_) vacant_.push_back(decision.tag);
        --open_;
        return true;
      case Agent::kAwaitsOpen: take_open(agent, decision); return true;
      default: return false;
    }
  }

  void take_open(Agent& agent, const Decision& decision) {
    const bool is_open = decision.status == AGENTGPU_APPLIED;
    agent.phase = is_open ? Agent::kIdle : Agent::kVacant;
    agent.run = decision.run;
    open_ += is_open ? 1 : 0;
    if (decision.reason == AGENTGPU_REASON_TABLE_FULL || decision.reason == AGENTGPU_REASON_OVER_QUOTA) {
      shortage_ = decision.reason;
    } else if (!player_.is_right_step(agent, decision)) {
      fail(player_.expectation(agent), decision);
    }
    if (shortage_ != 0) fail_for_room();  // Again for each, since a refusal can overtake earlier opens.
  }

  [[gnu::cold]] void fail_for_room() {
    const bool is_quota = shortage_ == AGENTGPU_REASON_OVER_QUOTA;
    failure_ = fmt::format(
        "the {} was full after {} of {} sessions; lower --sessions, or start agentgpud with a higher {}",
        is_quota ? "namespace's quota" : "session table", open_, size(),
        is_quota ? "--quota-sessions" : "--max-sessions");
  }

  [[gnu::cold]] void fail(std::string_view what, const Decision& got) {
    if (!failure_.empty()) return;
    const std::string reason = got.reason == 0 ? "" : fmt::format(" ({})", agentgpu_reason_text(got.reason));
    failure_ = fmt::format(
        "wrong decision for agent {}: {}; got {}{}, run {}, state '{}', call {}, count {}, values [{}], "
        "flags {:#x}",
        got.tag, what, agentgpu_status_text(got.status), reason, got.run, server_.text(got.state), got.call,
        got.count, fmt::join(std::span(got.values, got.value_count), ", "), got.flags);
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
  template <bool CountsTime = true>
  void receive() {
    if (answered_ == submitted_) return;  // A ring can be full for a moment after its last decision.
    take(CountsTime ? await_and_count_time() : await_decisions(), [](const Agent&) {});
  }

  template <typename OnAnswer>
  void take(std::span<const Decision> decisions, OnAnswer on_answer) {
    size_t answers = 0;
    for (const Decision& decision : decisions) {
      Agent* const agent = decision.tag < size() ? &agents_[decision.tag] : nullptr;
      if (agent != nullptr && agent->phase == Agent::kAwaitsEvent && player_.is_right_step(*agent, decision))
          [[likely]] {
        agent->phase = Agent::kIdle;
      } else if (agent == nullptr || (decision.flags & AGENTGPU_NOTICE) || !take_other(*agent, decision)) {
        fail("none was awaited", decision);
        continue;
      }
      ++answers;
      on_answer(*agent);
    }
    answered_ += answers;
  }

  template <bool CountsTime = true>
  void drain() {
    while (!send() || answered_ < submitted_) receive<CountsTime>();
  }

  // Keeps the pipeline full. `fill` adds up to a batch of inputs, and returns whether more will follow.
  template <typename Fill>
  void stream(Fill fill) {
    for (bool more = true; more && !must_stop();) {
      more = fill();
      if (batch_size_ == 0) receive();
      while (!send() || submitted_ - answered_ > pace_.in_flight_max - kBatch) receive();
    }
    drain();
    throw_if_failed();
  }

  // `visit` gets each number below `size()` once, and adds one input or none.
  template <typename Visit>
  void for_each_agent(Visit visit) {
    uint32_t next = 0;
    stream([&] {
      while (batch_size_ < kBatch && next < size()) visit(next++);
      return next < size();
    });
  }

  Server& server_;
  Pace pace_;
  Player player_;
  std::vector<Agent> agents_;     // An input's tag is its agent's place here.
  std::vector<uint32_t> ended_;   // The agents that have a close to send,
  std::vector<uint32_t> vacant_;  // and those that have an open to send.
  uint32_t cursor_ = 0;
  uint32_t open_ = 0;     // Sessions.
  uint8_t shortage_ = 0;  // The reason why an open found no room.
  uint64_t submitted_ = 0;
  uint64_t answered_ = 0;
  uint64_t lives_ = 0;
  int64_t waited_ns_ = 0;
  bool closing_ = false;
  std::string failure_;  // The first one.

  size_t batch_size_ = 0;
  size_t batch_sent_ = 0;
  std::array<Input, kBatch> batch_{};
  std::array<Player::Fields, kBatch> fields_{};
  std::array<Player::Opening, kBatch> openings_{};
  std::array<Decision, 64> decisions_{};  // Few enough to stay in the first-level cache.
};

}  // namespace agentgpu::bench

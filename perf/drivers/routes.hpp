// A load whose events are spread over a chosen number of routes. Each route is a rule with the same
// operations and other constants, so the routes cost the same but no two share their code.
#pragma once

#include <fmt/format.h>

#include <array>
#include <chrono>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "agentgpu/agentgpu.hpp"
#include "ctl/bench/figures.hpp"

namespace agentgpu::perf {

class Routes {
 public:
  static constexpr uint32_t kRoutesMax = 70;

  Routes(const std::string& socket, uint32_t sessions) : client_(connect(socket)), agents_(sessions) {
    for (uint32_t route = 0; route < kRoutesMax; ++route)
      events_[route] = client_.name(fmt::format("e{}", route));
    fields_.fill({client_.name("amount"), 0});
    // In a random order, so that a walk over the agents jumps all over the daemon's table.
    const Name program = client_.name("routes");
    for (const uint32_t tag : bench::shuffled(sessions)) {
      agents_[tag].session = session_of(std::to_string(tag));
      add(open(agents_[tag].session, program), tag);
    }
    drain();
  }

  void use(uint32_t routes) {
    if (routes < 1 || routes > kRoutesMax) {
      throw std::runtime_error(fmt::format("expected 1 to {} routes, not {}", kRoutesMax, routes));
    }
    routes_ = routes;
  }

  bench::Rate measure_rate(double seconds) {
    bench::Rate rate;
    waited_ns_ = 0;
    const int64_t start_ns = shm::monotonic_ns();
    do {
      for (uint32_t i = 0; i < bench::kBatch; ++i) add_event();
      rate.events += bench::kBatch;
    } while (shm::monotonic_ns() < start_ns + bench::to_ns(seconds));
    drain();
    rate.elapsed_ns = shm::monotonic_ns() - start_ns;
    rate.waited_ns = waited_ns_;
    return rate;
  }

  bench::RoundTrip measure_round_trip(double seconds) {
    return bench::time_round_trips(
        seconds, [&] { add_event(); }, [&] { drain(); });
  }

 private:
  static constexpr int64_t kMask = (1 << 30) - 1;

  struct Agent {
    Session session{};
    int32_t x = 0;  // These two already count the event in flight.
    int32_t y = 0;
    bool is_awaited = false;
  };

  static constexpr int64_t factor(uint32_t route) { return 3 + 2 * route; }
  static constexpr int64_t offset(uint32_t route) { return 1000 + route; }

  static Client connect(const std::string& socket) {
    std::string events;
    std::string rules;
    for (uint32_t route = 0; route < kRoutesMax; ++route) {
      events += fmt::format("e{} = ['amount']\n", route);
      rules += fmt::format(
          "[[states.mixing.rules]]\non = 'e{0}'\nwhen = 'event.amount < {3} + {2}'\n"
          "set = {{ x = '(x * {1} + event.amount) & {3}', y = '((y ^ x) + {2} + (x >> 7)) & {3}' }}\n",
          route, factor(route), offset(route), kMask);
    }
    const std::string head = "name = 'routes'\nstart = 'mixing'\nvars = { x = 0, y = 0 }\n";
    const std::string state = "[states.mixing]\nreport = { x = 'x', y = 'y' }\n";
    load("routes.toml", head + "[events]\n" + events + state + rules, socket);
    return Client(socket);
  }

  void add_event() {
    const uint32_t tag = std::exchange(cursor_, cursor_ + 1 == agents_.size() ? 0 : cursor_ + 1);
    Agent& agent = agents_[tag];
    if (agent.is_awaited) drain();
    const uint64_t bits = bench::next_random(random_);
    const auto route = static_cast<uint32_t>((bits >> 32) * routes_ >> 32);
    Value& amount = fields_[batch_size_];
    amount.value = static_cast<int64_t>(bits >> 24 & 0xFFFF);
    agent.y = static_cast<int32_t>(((agent.y ^ agent.x) + offset(route) + (agent.x >> 7)) & kMask);
    agent.x = static_cast<int32_t>((agent.x * factor(route) + amount.value) & kMask);
    add(event(agent.session, events_[route], {&amount, 1}), tag);
  }

  void add(const Input& input, uint32_t tag) {
    agents_[tag].is_awaited = true;
    (batch_[batch_size_++] = input).tag = tag;
    if (batch_size_ == bench::kBatch) send(bench::kInFlightMax - bench::kBatch);
  }

  void drain() { send(0); }

  void send(size_t in_flight_max) {
    std::span<const Input> rest(batch_.data(), std::exchange(batch_size_, 0));
    while (!rest.empty()) {
      const size_t taken = client_.submit(rest);
      in_flight_ += taken;
      rest = rest.subspan(taken);
    }
    while (in_flight_ > in_flight_max) receive();
  }

  // As in `bench::Workload`.
  std::span<Decision> await_decisions() {
    for (uint32_t spin = 0; spin < bench::kMemoryPace.spins_max; ++spin) {
      if (const auto decisions = client_.poll(decisions_); !decisions.empty()) return decisions;
      shm::relax();
    }
    return client_.wait(decisions_, std::chrono::seconds(10));
  }

  void receive() {
    std::span<Decision> decisions = client_.poll(decisions_);
    if (decisions.empty()) {
      const int64_t start_ns = shm::monotonic_ns();
      decisions = await_decisions();
      waited_ns_ += shm::monotonic_ns() - start_ns;
    }
    if (decisions.empty()) throw std::runtime_error("the daemon has stopped answering");
    for (const Decision& decision : decisions) {
      Agent& agent = agents_.at(decision.tag);
      const bool is_right = decision.status == AGENTGPU_APPLIED && decision.value_count == 2 &&
                            decision.values[0] == agent.x && decision.values[1] == agent.y;
      if (!is_right || !std::exchange(agent.is_awaited, false)) {
        throw std::runtime_error(fmt::format("wrong decision for session {}", decision.tag));
      }
    }
    in_flight_ -= decisions.size();
  }

  Client client_;
  std::vector<Agent> agents_;
  std::array<Name, kRoutesMax> events_{};
  uint32_t routes_ = 1;
  uint32_t cursor_ = 0;
  uint64_t random_ = bench::kSeed;
  size_t in_flight_ = 0;
  int64_t waited_ns_ = 0;
  size_t batch_size_ = 0;
  std::array<Input, bench::kBatch> batch_{};
  std::array<Value, bench::kBatch> fields_{};
  std::array<Decision, 64> decisions_{};
};

}  // namespace agentgpu::perf

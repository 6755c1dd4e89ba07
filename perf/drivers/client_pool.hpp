// Several clients that one thread drives, as the one server of a `bench::Workload`.
#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::perf {

class ClientPool {
 public:
  ClientPool(const std::string& socket, uint32_t clients) {
    std::generate_n(std::back_inserter(members_), clients, [&] { return Member{Client(socket)}; });
  }

  Client& first() { return members_.front().client; }

  // With this many in flight, every client has work in its ring.
  [[nodiscard]] uint32_t in_flight_min() const { return 2 * kBurst * static_cast<uint32_t>(members_.size()); }

  Name name(const std::string& text) { return first().name(text); }
  std::string_view text(Name name) { return first().text(name); }

  // An agent always uses the same client, which therefore owns its session.
  size_t submit(std::span<const Input> inputs) {
    if (members_.size() == 1) return first().submit(inputs);
    auto next = inputs.begin();
    while (next != inputs.end()) {
      const uint32_t burst = next->tag / kBurst;
      const auto end =
          std::find_if(next, inputs.end(), [&](const Input& in) { return in.tag / kBurst != burst; });
      Member& member = members_[burst % members_.size()];
      const size_t taken = member.client.submit({next, end});
      if (member.awaited == 0 && taken > 0) waiting_.push_back(&member);
      member.awaited += taken;
      next += static_cast<ptrdiff_t>(taken);
      if (next != end) break;
    }
    return next - inputs.begin();
  }

  // Polls the clients round-robin.
  std::span<Decision> poll(std::span<Decision> room) {
    if (members_.size() == 1) return first().poll(room);
    return waiting_.empty() ? room.first(0) : rotate(waiting_.front()->client.poll(room));
  }

  // Only while a decision is awaited.
  std::span<Decision> wait(std::span<Decision> room, std::chrono::milliseconds timeout) {
    if (members_.size() == 1) return first().wait(room, timeout);
    return rotate(waiting_.front()->client.wait(room, timeout));
  }

 private:
  // Neighbouring agents that share a client. With fewer, the one thread would be the limit.
  static constexpr uint32_t kBurst = 32;

  struct Member {
    Client client;
    size_t awaited = 0;
  };

  std::span<Decision> rotate(std::span<Decision> received) {
    Member* const member = waiting_.front();
    waiting_.pop_front();
    member->awaited -= received.size();
    if (member->awaited > 0) waiting_.push_back(member);
    return received;
  }

  std::vector<Member> members_;
  std::deque<Member*> waiting_;  // Those that await a decision.
};

}  // namespace agentgpu::perf

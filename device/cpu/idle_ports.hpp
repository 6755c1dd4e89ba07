// For a team of one thread: tells which of many ports are worth polling. Of an idle port, it reads nothing
// but the tail.
#pragma once

#include <span>

#include "device/shard.hpp"

namespace agentgpu::device {

template <typename Team>
class IdlePorts {
 public:
  explicit IdlePorts(const Shard& shard) : shard_(shard), idle_ports_(shard.scratch->idle_ports.data()) {}

  // Until its tail moves, or `mark_active`.
  void mark_idle(const Port& port) const {
    idle_ports_[port.turn] = {&port.segment->inputs.tail, port.input_head};
  }
  void mark_active(const Port& port) const { idle_ports_[port.turn].tail = nullptr; }

  // The numbers of the ports to poll, in round-robin order from `first_turn`.
  [[nodiscard, gnu::noinline]] std::span<const uint16_t> active_ports(uint32_t first_turn) const {
    const bool looks = shard_.state->nearly_full_rounds % kRoundsPerLook == 0;
    uint16_t* const first = shard_.scratch->active_ports.data();
    uint16_t* end = first;
    const auto pass = [&](uint32_t from, uint32_t to) {
      for (uint32_t turn = from; turn < to; ++turn) {
        const auto [tail, head] = idle_ports_[turn];
        if (tail == nullptr || (looks && Team::peek(*tail) != head)) [[unlikely]]
          *end++ = shard_.polled[turn];
      }
    };
    pass(first_turn, shard_.polled_count);
    pass(0, first_turn);
    return {first, end};
  }

 private:
  // While rounds are nearly full, idle ports are looked at this seldom: each look walks the page tables.
  static constexpr uint32_t kRoundsPerLook = 4;

  const Shard& shard_;
  IdlePort* idle_ports_;
};

}  // namespace agentgpu::device

// The order of a round's steps. Like events go together, so that their branches are predicted.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "device/round/input.hpp"
#include "perf/peers/handwritten/vocabulary.hpp"

namespace agentgpu::perf::handwritten {

class Order {
 public:
  static constexpr uint32_t kSlots = 256;

  static bool is_short_event(const shm::InputSlot& input) {
    return input.kind == shm::InputKind::kEvent && input.slots == 1;
  }

  // Only a session's first input moves ahead. All else stays in order, in the last group.
  void sort(std::span<const shm::InputSlot> slots) {
    std::array<uint32_t, kGroups> sizes{};
    for (uint32_t i = 0; i < slots.size(); ++i) {
      bool& is_seen = seen_[slots[i].words[0] % seen_.size()];
      const uint32_t group = group_of(slots[i], is_seen);
      is_seen = true;
      groups_[group][sizes[group]++] = static_cast<uint8_t>(i);
    }
    for (const shm::InputSlot& slot : slots) seen_[slot.words[0] % seen_.size()] = false;
    uint8_t* next = order_.data();
    for (uint32_t group = 0; group < kGroups; ++group)
      next = std::copy_n(groups_[group].begin(), sizes[group], next);
  }

  uint32_t operator[](uint32_t k) const { return order_[k]; }

 private:
  enum Group : uint8_t { kOther, kResult, kMessage, kTextReply, kToolReply, kGroups };

  // Free of branches. A wrong guess at the reply's `tool_calls` costs only time.
  static uint32_t group_of(const shm::InputSlot& input, bool is_seen) {
    const uint64_t first_values = input.words[shm::InputSlot::kFixedWords + 1];
    const uint32_t has_tools = shm::second_of_pair(first_values).value != 0 ? 1 : 0;
    const uint32_t group = uint32_t{input.name == name("result")} * kResult +
                           uint32_t{input.name == name("message")} * kMessage +
                           uint32_t{input.name == name("reply")} * (kTextReply + has_tools);
    const uint32_t may_move =
        uint32_t{input.kind == shm::InputKind::kEvent} & uint32_t{input.slots == 1} & uint32_t{!is_seen};
    return kGroups - 1 - group * may_move;
  }

  std::array<bool, 1 << 13> seen_{};  // By some bits of the key.
  std::array<std::array<uint8_t, kSlots>, kGroups> groups_{};
  std::array<uint8_t, kSlots> order_{};
};

}  // namespace agentgpu::perf::handwritten

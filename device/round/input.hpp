// Reads the scheduler's own copy of an input. Any bytes are safe, once its slots are known to be there.
#pragma once

#include "device/cuda/shared_memory.hpp"
#include "shm/records.hpp"

namespace agentgpu::device {

// For a step that nobody sent.
constexpr shm::InputSlot input_with(shm::Key key) { return {{}, 1, 0, 0, 0, 0, {key.low, key.high}}; }

constexpr shm::Key key_of(const shm::InputSlot& input) { return {input.words[0], input.words[1]}; }
constexpr uint32_t tag_of(const shm::InputSlot& input) { return static_cast<uint32_t>(input.words[2]); }
constexpr uint32_t call_of(const shm::InputSlot& input) {
  return static_cast<uint32_t>(input.words[2] >> 32);
}
constexpr bool has_run(const shm::InputSlot& input) { return (input.flags & shm::input_flag::kHasRun) != 0; }
constexpr bool has_seq(const shm::InputSlot& input) { return (input.flags & shm::input_flag::kHasSeq) != 0; }
constexpr bool wants_close_notice(const shm::InputSlot& input) {
  return (input.flags & shm::input_flag::kTellClose) != 0;
}
constexpr uint64_t run_of(const shm::InputSlot& input) { return input.words[shm::InputSlot::kFixedWords]; }
constexpr int64_t seq_of(const shm::InputSlot& input) {
  return static_cast<int64_t>(input.words[shm::InputSlot::kFixedWords + (has_run(input) ? 1 : 0)]);
}
constexpr uint32_t first_value_word(const shm::InputSlot& input) {
  return shm::InputSlot::kFixedWords + (has_run(input) ? 1 : 0) + (has_seq(input) ? 1 : 0);
}

class ValueReader {
 public:
  AGENTGPU_LANE explicit ValueReader(const shm::InputSlot& input)
      : slot_(&input), slots_left_(input.slots - 1U), word_(first_value_word(input)) {}

  // Past the input's end it gives name 0, which nothing has.
  AGENTGPU_LANE shm::NamedValue next() {
    if (held_ != 0) {
      const shm::NamedValue second = shm::second_of_pair(held_);
      held_ = 0;
      return second;
    }
    const uint64_t word = next_word();
    if (shm::is_plain_word(word)) return shm::plain_value(word);
    if (shm::is_pair_word(word)) return shm::first_of_pair(held_ = word);
    const auto value = static_cast<int64_t>(next_word());
    return {overran_ ? shm::Name{0} : shm::name_in(word), value};
  }

  // Bytes `i` to `i + 3` of the text that follows the values. Call it for 0, 4, and so on.
  AGENTGPU_LANE uint32_t text_at(uint32_t i) {
    held_ = i % 8 == 0 ? next_word() : held_ >> 32;
    return static_cast<uint32_t>(held_);
  }

  [[nodiscard]] AGENTGPU_LANE bool overran() const { return overran_; }

 private:
  AGENTGPU_LANE uint64_t next_word() {
    if (word_ == shm::InputSlot::kWords) {
      overran_ = slots_left_ == 0;
      if (overran_) return 0;
      slot_ = item_after(slot_);
      --slots_left_;
      word_ = 0;
    }
    return slot_->words[word_++];
  }

  const shm::InputSlot* slot_;
  uint64_t held_ = 0;  // A word that is partly read: a pair, or eight bytes of the text.
  uint32_t slots_left_;
  uint32_t word_;
  bool overran_ = false;
};

}  // namespace agentgpu::device

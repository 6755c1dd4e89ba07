// For a team of one thread: has a round's sessions on their way from memory before the first is stepped.
//
// A first touch walks the page tables, and walks overlap only if they are issued close together. So buckets
// are fetched for a whole round in one loop, and records in bursts.
#pragma once

#include <span>

#include "device/sessions/timer_tree.hpp"

namespace agentgpu::device {

template <typename Team>
class SessionPrefetcher {
 public:
  static constexpr size_t kBurst = 16;

  explicit SessionPrefetcher(const Shard& shard)
      : shard_(shard), table_(shard), guesses_(shard.scratch->guesses.data()) {}

  // For a lone input, whose bucket can be on its way while the round gets ready. It is still its client's.
  void prefetch_first(const Port& port) const {
    const auto& words = port.segment->inputs.at(port.input_head).words;
    table_.prefetch_bucket(table_.hash({Team::peek(words[0]), Team::peek(words[1])}, port.space));
  }

  // Copies a window's slots, and asks for their buckets.
  [[gnu::noinline]] void copy_inputs(const Window& window) const {
    constexpr uint32_t kLead = 16;
    const Port& port = shard_.ports[window.port];
    auto& ring = port.segment->inputs;
    const SessionTable<Team> table = table_;
    const Space space = port.space;
    const uint32_t head = port.input_head;
    const uint32_t size = window.copied_end - window.first;
    const uint32_t published = port.input_slots;
    shm::InputSlot* const copies = &shard_.scratch->slots[window.first];
    Guess* const guesses = guesses_ + window.first;
    for (uint32_t k = 0; k < size; ++k) {
      if (k + kLead < published) Team::prefetch(&ring.at(head + k + kLead));
      Team::copy_in(copies[k], ring.at(head + k));
      table.prefetch_bucket(guesses[k].hash = table.hash(key_of(copies[k]), space));
    }
  }

  // For slots that have a hint.
  void fetch_records(std::span<const uint16_t> slots) const {
    for (const uint16_t i : slots) {
      const Hint& hint = guesses_[i].hint;
      hint.fetch_rest<Team, 0>();
      TimerTree<Team>(shard_).prefetch_leaf(hint.ref);
    }
  }

  // The same, and the extras, which a close needs.
  void fetch_whole(std::span<const uint16_t> slots) const {
    for (const uint16_t i : slots) {
      guesses_[i].hint.template fetch_rest<Team, 0>();
      Team::prefetch(&extras_at(shard_, guesses_[i].hint.ref));
    }
  }

  // For the steps of a wave that are not routed yet. Timers, and those whose session is new, have no guess.
  void guess_missing(std::span<const uint16_t> members) const {
    for (const uint16_t i : members) {
      Step& step = shard_.scratch->steps[i];
      if (step.record == nullptr) table_.guess_record(step);
    }
  }

 private:
  const Shard& shard_;
  SessionTable<Team> table_;
  Guess* guesses_;
};

}  // namespace agentgpu::device

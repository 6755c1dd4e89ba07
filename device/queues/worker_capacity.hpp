// A worker's capacity, over all shards. Its word is the only memory that two teams write: a fixed share
// for each shard would leave a worker of capacity 1 with no calls from most of them. No team waits for it.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

template <typename Team>
class WorkerCapacity {
 public:
  AGENTGPU_LANE WorkerCapacity(const Shard& shard, const Port& worker)
      : shard_(shard), word_(shard.capacity_words[port_of(worker.attached_handle)]) {}

  // Says whether this shard has a call for the worker. Returns whether there is a place for one.
  [[nodiscard]] AGENTGPU_RARE bool ask(bool has_call, uint32_t capacity) const {
    const uint64_t bit = uint64_t{1} << (kRequestsAt + shard_.number);
    if (update([&](uint64_t word) { return has_call ? word | bit : word & ~bit; }) && !has_call)
      Team::set(shard_.state->made_progress, 1U);  // Another shard may be next in line now.
    return is_free(Team::peek(word_), capacity);
  }

  // Takes a place, unless another shard was quicker.
  [[nodiscard]] AGENTGPU_RARE bool take(uint32_t capacity) const {
    return update([&](uint64_t word) {
      return is_free(word, capacity) ? (word & kBelowTaker) + 1 + (uint64_t{shard_.number} << kTakerAt)
                                     : word;
    });
  }

  AGENTGPU_RARE void add(int32_t places) const {
    update([&](uint64_t word) { return word + static_cast<uint64_t>(places); });
  }

 private:
  // From the low end: the places that are taken, a bit for each shard that asks, and the last to take one.
  static constexpr uint32_t kRequestsAt = 32;
  static constexpr uint32_t kTakerAt = kRequestsAt + limits::kShards;
  static constexpr uint64_t kBelowTaker = (uint64_t{1} << kTakerAt) - 1;
  static_assert(limits::kShards < uint64_t{1} << (64 - kTakerAt));

  // Shards that ask take turns, so a place is left for each that comes before this one.
  [[nodiscard]] AGENTGPU_LANE bool is_free(uint64_t word, uint32_t capacity) const {
    auto claimed = static_cast<uint32_t>(word);
    const auto after = [&](uint64_t shard) { return shard + 1 == shard_.shards ? 0 : shard + 1; };
    for (uint64_t other = after(word >> kTakerAt); other != shard_.number; other = after(other))
      claimed += word >> (kRequestsAt + other) & 1;
    return claimed < capacity;
  }

  // Returns whether the word changed. It tries again only if another team has got somewhere.
  template <typename Change>
  AGENTGPU_LANE bool update(Change change) const {  // NOLINT(modernize-use-nodiscard)
    for (uint64_t word = Team::peek(word_); change(word) != word;) {
      if (Team::replace(word_, word, change(word))) return true;
    }
    return false;
  }

  const Shard& shard_;
  uint64_t& word_;
};

}  // namespace agentgpu::device

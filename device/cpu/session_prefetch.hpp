// For a team of one thread: finds the next round's sessions while this round computes. A core drops
// prefetches past a dozen or so in flight, so each of the round's loops issues a few. It reads inputs that
// are still their client's, but only for hints.
#pragma once

#include <span>

#include "device/sessions/timer_tree.hpp"

namespace agentgpu::device {

template <typename Team>
class SessionPrefetcher {
 public:
  explicit SessionPrefetcher(const Shard& shard)
      : shard_(shard), table_(shard), ahead_(shard.scratch->ahead) {}

  // For the first of the `size` slots that this round takes from the port.
  [[nodiscard]] std::span<const Hint> take_hints(uint32_t number, uint32_t size) const {
    const auto [position, first, count] = ahead_.by_port[number];
    const uint32_t taken =
        position == shard_.ports[number].input_head ? arithmetic::min<uint32_t>(count, size) : 0;
    ahead_.taken += taken;
    return {ahead_.hints.data() + first, taken};
  }

  // For a lone input, whose bucket can be on its way while the round gets ready.
  void prefetch_first(const Port& port) const {
    const auto& words = port.segment->inputs.at(port.input_head).words;
    table_.prefetch_bucket(table_.hash({Team::peek(words[0]), Team::peek(words[1])}, port.space));
  }

  // The next round will likely take as many again.
  void look_ahead(uint32_t number, uint32_t size) const {
    const Port& port = shard_.ports[number];
    auto& ring = port.segment->inputs;
    const uint32_t position = port.input_head + size;
    const uint32_t left = port.input_slots - size;
    const uint32_t count = arithmetic::min(size, left);
    const Space space = port.space;
    uint64_t* const hashes = ahead_.hashes.data() + ahead_.count;
    ahead_.by_port[number] = {position, static_cast<uint16_t>(ahead_.count), static_cast<uint16_t>(count)};
    ahead_.count += count;
    for (uint32_t k = 0; k < count; ++k) {
      if (count + k < left) Team::prefetch(&ring.at(position + count + k));
      const auto& words = ring.at(position + k).words;
      hashes[k] = table_.hash({Team::peek(words[0]), Team::peek(words[1])}, space);
    }
  }

  // For the steps of this round that nothing was seen of.
  void guess_missing(std::span<const uint16_t> members) const {
    if (ahead_.taken >= members.size()) return;
    for (const uint16_t i : members) {
      Step& step = shard_.scratch->steps[i];
      if (step.record == nullptr && table_.guess_record(step))
        TimerTree<Team>(shard_).prefetch_leaf(step.ref);
    }
  }

  [[nodiscard]] std::span<const uint64_t> hashes() const { return {ahead_.hashes.data(), ahead_.count}; }
  void fetch_bucket(uint64_t hash) const { table_.prefetch_bucket(hash); }

  // Once the buckets have had time to come.
  [[gnu::noinline]] void find_records() const {
    const std::span<Hint> hints = std::span(ahead_.hints).first(ahead_.count);
    const uint64_t* const hashes = ahead_.hashes.data();
    for (size_t k = 0; k < hints.size(); ++k) {
      if (k + kLead < hints.size()) fetch_bucket(hashes[k + kLead]);  // Again, in case it was dropped.
      hints[k] = table_.hint(hashes[k]);
    }
    // A first touch walks the page tables, and walks overlap only if they are issued close together.
    for (const Hint& hint : hints) Team::prefetch(hint.record);
  }

  // What a strip is to fetch, by its places in its wave.
  [[nodiscard]] std::span<const Hint> share(uint32_t first, uint32_t size) const {
    const uint32_t count = ahead_.count;
    return {ahead_.hints.data() + first, first < count ? arithmetic::min(size, count - first) : 0};
  }

  // After a round's first wave.
  void reset() const { ahead_.count = ahead_.taken = 0; }

 private:
  static constexpr size_t kLead = 32;

  const Shard& shard_;
  SessionTable<Team> table_;
  Lookahead& ahead_;
};

}  // namespace agentgpu::device

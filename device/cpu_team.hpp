// The team of one thread: phases are plain loops, and words that lanes share need no atomics.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "device/host_words.hpp"
#include "device/team.hpp"

namespace agentgpu::device {

class CpuTeam : public HostWords {
 public:
  static constexpr uint32_t kSteps = 256;  // A round's records then stay in the second-level cache,
  static constexpr uint32_t kStrip = 32;   // and a strip's in the first.
  static constexpr uint32_t kWaves = 64;
  static constexpr uint32_t kCopyBytes = 64;

  template <typename Action>
  static void one(Action action) {
    action();
  }

  template <typename Read>
  static auto agree(Read read) {
    return read();
  }

  template <typename Action>
  static void each(uint32_t count, Action action) {
    for (uint32_t i = 0; i < count; ++i) action(i);
  }

  template <typename Prefetch>
  static void warm(uint32_t count, Prefetch prefetch) {
    each(count, prefetch);
  }

  template <typename Early, typename Late>
  static void pipeline(uint32_t count, Early early, Late late) {
    const uint32_t lead = std::min(count, kPipelineLead);
    for (uint32_t i = 0; i < count + lead; ++i) {
      if (i < count) early(i);
      if (i >= lead) late(i - lead);
    }
  }

  template <typename Action>
  static void strips(uint32_t count, Action action) {
    for (uint32_t first = 0; first < count; first += kStrip) action(first, std::min(kStrip, count - first));
  }

  template <typename Value, typename Place>
  static uint32_t scan(uint32_t count, Value value, Place place) {
    uint32_t sum = 0;
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t own = value(i);
      place(i, sum, own);
      sum += own;
    }
    return sum;
  }

  template <typename Key, typename Link>
  void chain(uint32_t count, Key key, Link link) {
    if (count < 2) return;
    begin_tally();
    for (uint32_t i = 0; i < count; ++i) {
      Tally& tally = tally_of(key(i));
      if (tally.count > 0) link(i, uint32_t{tally.count}, uint32_t{tally.position});
      ++tally.count;
      tally.position = static_cast<uint16_t>(i);
    }
  }

  // A counting sort over the keys that occur.
  template <typename Key, typename Place, typename Done>
  void group(uint32_t count, Key key, Place place, Done done) {
    if (count == 1) {
      place(0, 0);
      return done(key(0), 1);
    }
    begin_tally();
    uint32_t groups = 0;
    for (uint32_t i = 0; i < count; ++i) {
      Tally& tally = tally_of(key(i));
      tally_of_item_[i] = &tally;
      if (tally.count++ == 0) groups_[groups++] = &tally;
    }
    uint32_t position = 0;
    for (uint32_t g = 0; g < groups; ++g) {
      groups_[g]->position = static_cast<uint16_t>(position);
      position += groups_[g]->count;
      done(groups_[g]->stamped_key % kStamp, uint32_t{groups_[g]->count});
    }
    for (uint32_t i = 0; i < count; ++i) place(i, uint32_t{tally_of_item_[i]->position++});
  }

  template <typename T>
  static T get(const T& word) {
    return word;
  }
  template <typename T>
  static void set(T& word, T value) {
    word = value;
  }
  template <typename T>
  static T add(T& word, T amount) {
    return std::exchange(word, word + amount);
  }
  static void lower(uint32_t& word, uint32_t value) { word = std::min(word, value); }
  static bool raise(uint64_t& word, uint64_t value) {
    if (word >= value) return false;
    word = value;
    return true;
  }
  static bool claim(uint32_t& word, uint32_t value) {
    if (word != 0) return false;
    word = value;
    return true;
  }
  static void copy_in(char* to, const char* from) { copy_once<kCopyBytes>(to, from); }

 private:
  static constexpr uint32_t kPipelineLead = 12;  // Enough work to cover a trip to memory.
  static constexpr uint32_t kTallies = 8 * kSteps;
  static constexpr uint32_t kStamp = 1U << kChainKeyBits;

  // An entry counts only if its key carries the current stamp, so the table is seldom cleared.
  struct Tally {
    uint32_t stamped_key;
    uint16_t count;
    uint16_t position;
  };

  void begin_tally() {
    stamp_ += kStamp;
    if (stamp_ != 0) return;
    tallies_ = {};
    stamp_ = kStamp;
  }

  Tally& tally_of(uint32_t key) {
    for (uint32_t at = key;; ++at) {
      Tally& tally = tallies_[at % kTallies];
      if (tally.stamped_key < stamp_) tally = {stamp_ + key, 0, 0};
      if (tally.stamped_key == stamp_ + key) return tally;
    }
  }

  uint32_t stamp_ = 0;
  std::array<Tally, kTallies> tallies_{};
  std::array<Tally*, kSteps> tally_of_item_{};
  std::array<Tally*, kSteps> groups_{};
};

}  // namespace agentgpu::device

// The team of one thread: sections are plain loops, and words that lanes share need no atomics.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "device/cpu/direct_stepper.hpp"
#include "device/cpu/event_router.hpp"
#include "device/cpu/host_words.hpp"
#include "device/cpu/idle_ports.hpp"
#include "device/cpu/strip_stepper.hpp"
#include "device/team.hpp"

namespace agentgpu::device {

class CpuTeam : public HostWords {
 public:
  static constexpr uint32_t kSteps = 256;        // A round's records then stay in the second-level cache,
  static constexpr uint32_t kStrip = kStripMax;  // and a strip's in the first.
  static constexpr uint32_t kWaves = 64;
  static constexpr uint32_t kManyPorts = 9;  // Fewer are all polled in every round.

  template <typename Action>
  static void one(Action action) {
    action();
  }

  template <typename Action>
  static auto decide(Action action) {
    return action();
  }

  template <typename Action>
  static void aside(Action action) {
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

  static bool narrow(bool /*is_little*/) { return true; }
  static void widen() {}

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

  void run_strip(Strip& strip) const { unit_(strip); }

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

  // Items whose keys end alike are linked backwards. Few have any such company.
  template <typename Key, typename Stays, typename Link>
  void chain(uint32_t count, Key key, Stays stays, Link link) {
    if (count < 2) return;
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t own = key(i);
      // The table is never cleared. What an earlier call left in it fails this test.
      uint32_t other = std::exchange(latest_[own % latest_.size()], static_cast<uint16_t>(i));
      const bool has_company = (items_[other].key ^ own) % latest_.size() == 0 && other < i;
      items_[i] = {own, kNone, 0};
      if (!has_company) [[likely]]
        continue;
      items_[i].earlier = static_cast<uint16_t>(other);
      if (own == kNoKey) continue;
      while (other != kNone && items_[other].key != own) other = items_[other].earlier;
      if (other == kNone) continue;
      items_[i].rank = items_[other].rank + 1;
      if (stays(i, uint32_t{items_[i].rank})) link(i, other);
    }
  }

  // A counting sort over the keys that occur.
  template <typename Key, typename Place, typename Done>
  void group(uint32_t count, Key key, Place place, Done done) {
    if (count == 1) {
      done(key(0), 1U);
      return place(0, 0U);
    }
    uint32_t groups = 0;
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t own = items_[i].key = key(i);
      if (counts_[own]++ == 0) groups_[groups++] = own;
    }
    uint32_t position = 0;
    for (const uint32_t own : std::span(groups_).first(groups)) {
      done(own, uint32_t{counts_[own]});
      position += std::exchange(counts_[own], static_cast<uint16_t>(position));
    }
    for (uint32_t i = 0; i < count; ++i) place(i, uint32_t{counts_[items_[i].key]++});
    for (const uint32_t own : std::span(groups_).first(groups)) counts_[own] = 0;
  }

  template <typename T>
  static const T& load(const T& record) {
    return record;  // NOLINT(bugprone-return-const-ref-from-parameter): a record is no temporary.
  }
  template <size_t First, size_t End, typename T>
  static void store(T& record, const T& copy) {
    std::memcpy(reinterpret_cast<char*>(&record) + First, reinterpret_cast<const char*>(&copy) + First,
                End - First);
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
  static void count(uint64_t& word, uint64_t amount) { word += amount; }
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

 private:
  static constexpr uint32_t kPipelineLead = 12;  // Enough work to cover a trip to memory.
  static constexpr uint16_t kNone = 0xFFFF;

  struct Item {
    uint32_t key;
    uint16_t earlier;
    uint16_t rank;
  };

  VectorUnit unit_ = vector_units().front();
  std::array<Item, kSteps> items_{};
  std::array<uint16_t, 32 * kSteps> latest_{};
  std::array<uint32_t, kSteps> groups_{};
  std::array<uint16_t, 1 << kGroupKeyBits> counts_{};  // All 0 between calls.
};

}  // namespace agentgpu::device

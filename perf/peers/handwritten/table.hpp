// Sessions by key, on huge pages: dense records, and an index of buckets that are searched as vectors.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "perf/peers/handwritten/session.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::perf::handwritten {

class Table {
 public:
  explicit Table(uint32_t capacity)
      : buckets_(capacity / kMeanEntries + 1),
        passed_(buckets_.items.size()),
        has_overflowed_(buckets_.items.size()),
        sessions_(capacity + 1),
        seed_{secret(), secret()},
        place_mask_(2 * std::bit_floor(capacity) - 1),
        capacity_(capacity) {}

  // Where the search for a key starts, and some more bits of its hash.
  struct Probe {
    uint32_t home;
    uint32_t tag;
  };

  [[nodiscard]] Probe probe_for(shm::Key key) const {
    const __uint128_t product = static_cast<__uint128_t>(key.low ^ seed_.low) * (key.high ^ seed_.high);
    const uint64_t hash = static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product);
    const auto home = static_cast<uint32_t>((hash >> 32) * buckets_.items.size() >> 32);
    return {home, static_cast<uint32_t>(hash) & ~place_mask_};
  }

  [[gnu::always_inline]] void prefetch(Probe probe) const { __builtin_prefetch(&buckets_.items[probe.home]); }

  // Nearly always the session, if there is one, and else any record. It reads none, and has no branch.
  [[nodiscard]] Session& guess(Probe probe) const {
    using Half = uint32_t __attribute__((vector_size(sizeof(Bucket) / 2)));
    const auto matching = [&](size_t first) {
      Half half;
      std::memcpy(&half, &buckets_.items[probe.home][first], sizeof half);
      return half & ((half & ~place_mask_) == probe.tag);
    };
    const auto [low, high] = std::bit_cast<std::array<uint64_t, 2>>(matching(0) | matching(4));
    const auto matches = static_cast<uint32_t>((low | high) >> 32 | low | high);
    return sessions_.items[std::min(matches & place_mask_, capacity_)];
  }

  [[nodiscard]] Session* find(shm::Key key, Probe probe) const {
    for (uint32_t at = probe.home;; at = after(at)) {
      for (const uint32_t entry : buckets_.items[at]) {
        const uint32_t place = entry ^ probe.tag;
        if (place <= place_mask_ && entry != 0 && sessions_.items[place].key == key)
          return &sessions_.items[place];
      }
      if (!has_overflowed_[at] || after(at) == probe.home) return nullptr;
    }
  }

  // For a new key. It reuses the record that was freed last, which is in the cache. Null if the table is
  // full.
  Session* create(Probe probe) {
    if (vacant_.empty()) {
      if (used_ == capacity_) return nullptr;
      sessions_.items[++used_].queued_ns = kNever;
      vacant_.push_back(used_);
    }
    const uint32_t place = vacant_.back();
    vacant_.pop_back();
    replace(probe, 0, probe.tag | place, 1);
    return &sessions_.items[place];
  }

  void erase(Session& session, Probe probe) {
    vacant_.push_back(place_of(session));
    replace(probe, probe.tag | place_of(session), 0, -1);
    session.run = 0;
  }

 private:
  // An entry is a tag and a place, or 0. Places count from 1.
  using Bucket = std::array<uint32_t, 8>;
  static constexpr uint32_t kMeanEntries = 3;  // One bucket in 260 then overflows.

  template <typename T>
  struct Array {
    explicit Array(size_t count)
        : memory(shm::map_private(count * sizeof(T))), items(static_cast<T*>(memory.get()), count) {}
    std::shared_ptr<void> memory;
    std::span<T> items;
  };

  static uint64_t secret() {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>()(device);
  }

  [[nodiscard]] uint32_t after(uint32_t at) const { return at + 1 == buckets_.items.size() ? 0 : at + 1; }
  [[nodiscard]] uint32_t place_of(const Session& session) const {
    return static_cast<uint32_t>(&session - sessions_.items.data());
  }

  // Changes the first such entry, and counts the buckets on the way to it.
  void replace(Probe probe, uint32_t old_entry, uint32_t new_entry, int32_t passes) {
    for (uint32_t at = probe.home;; at = after(at)) {
      Bucket& bucket = buckets_.items[at];
      if (auto* const entry = std::ranges::find(bucket, old_entry); entry != bucket.end()) {
        *entry = new_entry;
        return;
      }
      has_overflowed_[at] = (passed_.items[at] += passes) != 0;
    }
  }

  Array<Bucket> buckets_;
  Array<int32_t> passed_;             // For each bucket, the entries that it had no room for.
  std::vector<bool> has_overflowed_;  // The same in bits, which stay in the cache.
  Array<Session> sessions_;
  std::vector<uint32_t> vacant_;
  shm::Key seed_;
  uint32_t place_mask_;
  uint32_t capacity_;
  uint32_t used_ = 0;
};

}  // namespace agentgpu::perf::handwritten

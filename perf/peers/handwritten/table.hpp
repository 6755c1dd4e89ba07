// Sessions by key, on huge pages: dense records, and an index with linear probing that is a quarter full.
#pragma once

#include <memory>
#include <random>
#include <span>

#include "perf/peers/handwritten/session.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::perf::handwritten {

class Table {
 public:
  explicit Table(uint32_t capacity)
      : index_(size_t{capacity} * 4), sessions_(capacity), annexes_(capacity), seed_{secret(), secret()} {}

  // Where the search for a key starts, and some more bits of its hash.
  struct Probe {
    uint32_t home;
    uint32_t tag;
  };

  [[nodiscard]] Probe probe_for(shm::Key key) const {
    const __uint128_t product = static_cast<__uint128_t>(key.low ^ seed_.low) * (key.high ^ seed_.high);
    const uint64_t hash = static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product);
    const auto home = static_cast<uint32_t>((hash >> 32) * index_.items.size() >> 32);
    return {home, static_cast<uint32_t>(hash) & ~kPlaceMask};
  }

  [[gnu::always_inline]] void prefetch(Probe probe) const { __builtin_prefetch(&index_.items[probe.home]); }

  // Nearly always the session. It reads no record.
  [[nodiscard]] Session* guess(Probe probe) const {
    return search(probe, [](const Session&) { return true; });
  }

  [[nodiscard]] Session* find(shm::Key key, Probe probe) const {
    return search(probe, [key](const Session& session) { return session.key == key; });
  }

  // For a new key. Null if the table is full.
  Session* create(Probe probe) {
    if (size_ == sessions_.items.size()) return nullptr;
    uint32_t at = probe.home;
    while (index_.items[at] != 0) at = after(at);
    index_.items[at] = probe.tag | (size_ + 1);
    return &sessions_.items[size_++];
  }

  [[nodiscard]] uint32_t size() const { return size_; }
  Annex& annex_of(const Session& session) { return annexes_.items[&session - sessions_.items.data()]; }

 private:
  static constexpr uint32_t kPlaceMask = 2 * limits::kSessions - 1;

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

  [[nodiscard]] uint32_t after(uint32_t at) const { return at + 1 == index_.items.size() ? 0 : at + 1; }

  template <typename Accept>
  [[nodiscard]] Session* search(Probe probe, Accept accept) const {
    for (uint32_t at = probe.home; index_.items[at] != 0; at = after(at)) {
      const uint32_t place = index_.items[at] ^ probe.tag;
      if (place <= kPlaceMask && accept(sessions_.items[place - 1])) return &sessions_.items[place - 1];
    }
    return nullptr;
  }

  Array<uint32_t> index_;  // A tag, and a place that counts from 1.
  Array<Session> sessions_;
  Array<Annex> annexes_;
  shm::Key seed_;
  uint32_t size_ = 0;
};

}  // namespace agentgpu::perf::handwritten

// For recovery: the set of keys whose erasure it has passed.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "device/rules/tables.hpp"
#include "shm/assert.hpp"

namespace agentgpu::core {

// Most keys that are looked up are not in it. A filter that fits the cache says so, without a miss.
class ErasedKeys {
 public:
  explicit ErasedKeys(uint64_t most)
      : slots_(std::bit_ceil(most + most / 2 + 1)), filter_(slots_.size() * kFilterBitsPerSlot) {}

  void prefetch(uint64_t hash) const { __builtin_prefetch(&slots_[hash & (slots_.size() - 1)]); }
  [[nodiscard]] bool may_contain(uint64_t hash) const { return filter_[bit_of(hash)]; }

  [[nodiscard]] bool contains(shm::Key key, device::Space space, uint64_t hash) const {
    return may_contain(hash) && slots_[place_of(key, space, hash)].is_set;
  }

  void insert(shm::Key key, device::Space space, uint64_t hash) {
    filter_[bit_of(hash)] = true;
    slots_[place_of(key, space, hash)] = {key, space, true};
  }

 private:
  static constexpr size_t kFilterBitsPerSlot = 8;

  struct Slot {
    shm::Key key;
    device::Space space;
    bool is_set;
  };

  [[nodiscard]] size_t bit_of(uint64_t hash) const { return hash & (slots_.size() * kFilterBitsPerSlot - 1); }

  // The key's slot, or the free one where it would go.
  [[nodiscard]] size_t place_of(shm::Key key, device::Space space, uint64_t hash) const {
    for (uint64_t at = hash;; ++at) {
      AGENTGPU_ASSERT(at - hash < slots_.size());
      const size_t place = at & (slots_.size() - 1);
      if (const Slot& slot = slots_[place]; !slot.is_set || (slot.key == key && slot.space == space))
        return place;
    }
  }

  std::vector<Slot> slots_;
  std::vector<bool> filter_;
};

}  // namespace agentgpu::core

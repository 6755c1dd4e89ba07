// The memory that kernels can reach.
#pragma once

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tests/emulator/checks/races.hpp"
#include "tests/emulator/checks/written_bytes.hpp"
#include "tests/emulator/machine/address.hpp"
#include "tests/emulator/zeroed.hpp"

namespace agentgpu::emulator {

struct Region {
  enum class Kind : uint8_t { kDevice, kHost, kShared, kParameter };

  // Memory of its own, which is aligned as asked and no better.
  Region(Kind what, uint64_t bytes, uint64_t alignment, std::string_view variable = {});
  explicit Region(std::span<std::byte> host);

  [[nodiscard]] bool contains(uint64_t position, uint64_t bytes) const {
    return position >= begin && position <= end && bytes <= end - position;
  }
  [[nodiscard]] std::byte* at(uint64_t position) const { return data + (position - begin); }
  // Such as "byte 8 of 64 bytes of device memory".
  [[nodiscard]] std::string describe(uint64_t position) const;

  Kind kind;
  std::string_view name;
  uint64_t begin;  // Positions.
  uint64_t end;
  Zeroed<std::byte> storage;
  std::byte* data;
  WrittenBytes written{begin, end};
  AccessHistory history{end};
};

// The device's allocations, and the host's memory that is registered with it.
class AddressSpace {
 public:
  // Returns the address of its first byte. None is ever used again, so a stale pointer faults.
  uint64_t add(std::unique_ptr<Region> region);
  void remove(uint64_t address) { regions_.at(region_of(address)).reset(); }
  void clear();

  // Null if the address is in no region's range.
  [[nodiscard]] Region* find(uint64_t address) const {
    return region_of(address) < regions_.size() ? regions_[region_of(address)].get() : nullptr;
  }

 private:
  std::vector<std::unique_ptr<Region>> regions_{1};
};

// Aligned words of 1, 2, 4 or 8 bytes. They are atomic, since the host may be using them too.

template <typename Action>
auto with_word(std::byte* word, uint32_t bytes, Action action) {
  static_assert(std::endian::native == std::endian::little, "the host's byte order is the GPU's");
  switch (bytes) {
    case 1: return action(std::atomic_ref(*reinterpret_cast<uint8_t*>(word)));
    case 2: return action(std::atomic_ref(*reinterpret_cast<uint16_t*>(word)));
    case 4: return action(std::atomic_ref(*reinterpret_cast<uint32_t*>(word)));
    default: return action(std::atomic_ref(*reinterpret_cast<uint64_t*>(word)));
  }
}

inline uint64_t load_word(std::byte* word, uint32_t bytes) {
  return with_word(word, bytes,
                   [](auto atomic) -> uint64_t { return atomic.load(std::memory_order_relaxed); });
}

inline void store_word(std::byte* word, uint32_t bytes, uint64_t value) {
  with_word(word, bytes, [value]<typename T>(std::atomic_ref<T> atomic) {
    atomic.store(static_cast<T>(value), std::memory_order_relaxed);
  });
}

// For a kernel's atomic accesses to host memory. Its fences can't order the emulator's thread and the host's,
// since ThreadSanitizer ignores fences. A release that the kernel lacks still shows, through `StoreBuffer`.

inline uint64_t acquire_word(std::byte* word, uint32_t bytes) {
  return with_word(word, bytes,
                   [](auto atomic) -> uint64_t { return atomic.load(std::memory_order_acquire); });
}

inline void release_word(std::byte* word, uint32_t bytes, uint64_t value) {
  with_word(word, bytes, [value]<typename T>(std::atomic_ref<T> atomic) {
    atomic.store(static_cast<T>(value), std::memory_order_release);
  });
}

}  // namespace agentgpu::emulator

// Numbers the shapes of a block's changes, in the order in which they first appear.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "device/observe/change_log.hpp"

namespace agentgpu::core {

// It remembers one shape for each hash. One that it has forgotten gets a second number, which is harmless.
class ShapeNumbers {
 public:
  template <typename OnNew>
  uint32_t number_of(const device::ChangeShape& shape, OnNew on_new) {
    const auto words = std::bit_cast<Words>(shape);
    uint64_t hash = 0;
    for (const uint64_t word : words) hash = std::rotl(hash, 11) ^ word;
    uint32_t& number = by_hash_[hash * 0x9E37'79B9'7F4A'7C15 >> (64 - kHashBits)];
    if (number >= shapes_.size() || !are_equal(shapes_[number], words)) [[unlikely]] {
      number = static_cast<uint32_t>(shapes_.size());
      shapes_.push_back(words);
      on_new();
    }
    return number;
  }

  void clear() { shapes_.clear(); }

 private:
  using Words = std::array<uint64_t, sizeof(device::ChangeShape) / 8>;
  static_assert(std::has_unique_object_representations_v<device::ChangeShape>);
  static constexpr int kHashBits = 12;

  // Without a call of `memcmp`.
  static bool are_equal(const Words& a, const Words& b) {
    uint64_t difference = 0;
    for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
    return difference == 0;
  }

  std::vector<Words> shapes_;
  std::vector<uint32_t> by_hash_ = std::vector<uint32_t>(1 << kHashBits);
};

}  // namespace agentgpu::core

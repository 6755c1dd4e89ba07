// The operations on shared memory that every team of host threads has in common.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>

#include "device/cuda/clock.hpp"
#include "device/team.hpp"
#include "shm/atomics.hpp"
#include "shm/records.hpp"

namespace agentgpu::device {

struct HostWords {
  static uint32_t acquire(const uint32_t& word) { return shm::load(word, std::memory_order_acquire); }
  static uint32_t acquire_change(const uint32_t& word, uint32_t /*known*/) { return acquire(word); }
  static void release(uint32_t& word, uint32_t value) { shm::store(word, value, std::memory_order_release); }
  static void release_both(uint32_t& first, uint32_t first_value, uint32_t& second, uint32_t second_value,
                           bool /*in_order*/) {
    release(first, first_value);
    release(second, second_value);
  }

  // For flags and counters, which publish nothing but themselves.
  template <typename T>
  static T peek(const T& word) {
    return shm::load(word, std::memory_order_relaxed);
  }
  template <typename T>
  static void poke(T& word, T value) {
    shm::store(word, value, std::memory_order_relaxed);
  }
  // For a word that the teams of several shards change. If it fails, `expected` is what it found.
  static bool replace(uint64_t& word, uint64_t& expected, uint64_t value) {
    return std::atomic_ref(word).compare_exchange_strong(expected, value, std::memory_order_relaxed);
  }
  static void full_fence() { shm::full_fence(); }
  static void release_fence() { std::atomic_thread_fence(std::memory_order_release); }

  static void copy_in(shm::InputSlot& to, const shm::InputSlot& from) {
    std::memcpy(&to, &from, sizeof to);
    // The client may be writing still, so the compiler must not read its slot again in place of the copy.
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
  // Built in place: a copy would load in wide pieces what was just stored in narrow ones, and stall.
  template <typename Fill>
  static void copy_out(shm::DecisionSlot& to, bool /*may_join*/, Fill fill) {
    fill(*::new (&to) shm::DecisionHead);
  }

  static uint32_t lowest_bit(uint64_t bits) { return std::countr_zero(bits); }

  static uint32_t find_tag(const uint16_t* tags, uint16_t tag) {
#ifdef __SSE2__
    // NOLINTBEGIN(portability-simd-intrinsics): the compiler's own vectors can't be turned into bits.
    const auto* const eights = reinterpret_cast<const __m128i*>(tags);
    const __m128i wanted = _mm_set1_epi16(static_cast<int16_t>(tag));
    const int equal = _mm_movemask_epi8(
        _mm_packs_epi16(_mm_cmpeq_epi16(eights[0], wanted), _mm_cmpeq_epi16(eights[1], wanted)));
    // NOLINTEND(portability-simd-intrinsics)
    return std::countr_zero(static_cast<uint32_t>(equal) | 1U << kTagsMax);
#else
    return static_cast<uint32_t>(std::find(tags, tags + kTagsMax, tag) - tags);
#endif
  }

  static void prefetch(const void* address) {
    __builtin_prefetch(address);
    asm volatile("");  // Or GCC takes a function that only prefetches to do nothing, and drops its calls.
  }
  static void prefetch_own(const void* address) { prefetch(address); }
  static void prefetch_to_write(const void* address) { __builtin_prefetch(address, 1); }

  static int64_t now_ns(FollowingClock& /*clock*/, int64_t /*host_ns*/) { return shm::monotonic_ns(); }
};

}  // namespace agentgpu::device

// The team of one thread block. Words that lanes share have block scope; those in host memory have
// system scope, and are only ever loaded and stored.
#pragma once

#include <cstring>
#include <cuda/atomic>
#include <cuda/ptx>

#include "device/cuda/clock.hpp"
#include "device/cuda/collectives.cuh"
#include "device/cuda/ring_traffic.cuh"
#include "device/marks.hpp"
#include "device/team.hpp"
#include "shm/records.hpp"

namespace agentgpu::device {

class CudaTeam {
 public:
  static constexpr uint32_t kLanes = 512;  // The most that leaves each lane 128 registers.
  static constexpr uint32_t kSteps = kStepsMax;
  static constexpr uint32_t kStrip = 1;
  static constexpr uint32_t kWaves = 8;  // Each costs barriers, however few steps it has.
  static_assert(kSteps >= limits::kCohort,
                "a release takes one round, so a block can stop while its log is full");

  struct Storage {
    KeyTable<kLanes> keys;
    // Two of each, used in turn, since slower warps may still be reading the last.
    uint32_t warp_sums[2][kLanes / kWarpLanes];
    uint32_t decided[2];
  };

  // A section must come before the first collective.
  AGENTGPU_LANE explicit CudaTeam(Storage& storage) : storage_(storage) { storage.keys.clear(); }

  template <typename Action>
  AGENTGPU_LANE void one(Action action) const {
    if (threadIdx.x == 0) action();
    barrier();
  }

  template <typename Action>
  AGENTGPU_LANE auto decide(Action action) {
    decltype(action()) result{};
    static_assert(sizeof result <= sizeof(uint32_t));
    uint32_t word = 0;
    if (threadIdx.x == 0) {
      result = action();
      std::memcpy(&word, &result, sizeof result);
    }
    word = broadcast(word);
    std::memcpy(&result, &word, sizeof result);
    return result;
  }

  // The last warp is the least likely to have items of its own.
  template <typename Action>
  AGENTGPU_LANE void aside(Action action) const {
    if (threadIdx.x == lanes_ - 1) action();
  }

  template <typename Read>
  AGENTGPU_LANE auto agree(Read read) const {
    const auto value = read();
    barrier();
    return value;
  }

  template <typename Action>
  AGENTGPU_LANE void each(uint32_t count, Action action) const {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count; i += lanes_) action(i);
    barrier();
  }

  // The other warps wait at one barrier, however many sections the first runs.
  [[nodiscard]] AGENTGPU_LANE bool narrow(bool is_little) {
    lanes_ = is_little ? kWarpLanes : kLanes;
    is_little ? mark<Mark::kShortRound>() : mark<Mark::kWideRound>();
    return threadIdx.x < lanes_;
  }
  AGENTGPU_LANE void widen() {
    if (is_narrow()) __syncthreads();
    lanes_ = kLanes;
  }

  // Other warps hide a lane's trips to memory, so nothing needs to run ahead.
  template <typename Early, typename Late>
  AGENTGPU_LANE void pipeline(uint32_t count, Early, Late late) const {
    each(count, late);
  }

  template <typename Action>
  AGENTGPU_LANE void strips(uint32_t count, Action action) const {
    each(count, [&](uint32_t i) AGENTGPU_INLINED { action(i, 1); });
  }

  template <typename Target, typename Source>
  AGENTGPU_LANE void copy(uint32_t count, Target target, Source source) const {
    AGENTGPU_ASSERT(count <= (is_narrow() ? kWarpLanes : kSteps));
    copy_slots<kLanes>(count, target, source);
    barrier();
  }

  // The first warp scans a few items alone.
  template <typename Value, typename Place>
  AGENTGPU_LANE uint32_t scan(uint32_t count, Value value, Place place) {
    CudaTeam scanners = *this;
    if (count <= kWarpLanes) scanners.lanes_ = kWarpLanes;
    const uint32_t total = threadIdx.x < scanners.lanes_ ? scanners.scan_together(count, value, place) : 0;
    return scanners.lanes_ == lanes_ ? total : broadcast(total);
  }

  template <typename Key, typename Stays, typename Link>
  AGENTGPU_LANE void chain(uint32_t count, Key key, Stays stays, Link link) {
    AGENTGPU_ASSERT(count <= (is_narrow() ? kWarpLanes : kSteps));
    if (count < 2) return;
    is_narrow() ? chain_in_warp(count, key, stays, link) : storage_.keys.chain(count, key, stays, link);
  }

  template <typename Key, typename Place, typename Done>
  AGENTGPU_LANE void group(uint32_t count, Key key, Place place, Done done) {
    AGENTGPU_ASSERT(count <= (is_narrow() ? kWarpLanes : kSteps));
    if (count > kWarpLanes) return storage_.keys.group(count, key, place, done);
    if (threadIdx.x < kWarpLanes) group_in_warp(count, key, place, done);
    if (!is_narrow()) __syncthreads();
  }

  // In pieces of 16 bytes. The compiler drops those that are not used.
  template <typename T>
  static AGENTGPU_LANE T load(const T& record) {
    static_assert(alignof(T) % sizeof(uint4) == 0);
    uint4 pieces[sizeof(T) / sizeof(uint4)];
#pragma unroll
    for (uint32_t i = 0; i < sizeof(T) / sizeof(uint4); ++i)
      pieces[i] = reinterpret_cast<const uint4*>(&record)[i];
    T copy;
    std::memcpy(&copy, pieces, sizeof copy);
    return copy;
  }
  template <size_t First, size_t End, typename T>
  static AGENTGPU_LANE void store(T& record, const T& copy) {
    static_assert((alignof(T) | First | End) % sizeof(uint4) == 0);
    uint4 pieces[sizeof(T) / sizeof(uint4)];
    std::memcpy(pieces, &copy, sizeof copy);
#pragma unroll
    for (uint32_t i = First / sizeof(uint4); i < End / sizeof(uint4); ++i)
      reinterpret_cast<uint4*>(&record)[i] = pieces[i];
  }

  // The barrier that ends the section orders these, so they are relaxed.
  template <typename T>
  static AGENTGPU_LANE T get(T& word) {
    return InBlock<T>(word).load(kRelaxed);
  }
  template <typename T>
  static AGENTGPU_LANE void set(T& word, T value) {
    InBlock<T>(word).store(value, kRelaxed);
  }
  // Unlike libcu++'s atomics, these let the compiler keep other words in registers across them.
  template <typename T>
  static AGENTGPU_LANE T add(T& word, T amount) {
    return atomicAdd_block(native(word), amount);
  }
  // In halves: in shared memory, adding 64 bits is a compare-and-swap loop, in which all lanes would collide.
  static AGENTGPU_LANE void count(uint64_t& word, uint64_t amount) {
    if (amount == 0) return;
    auto* const halves = reinterpret_cast<uint32_t*>(&word);
    const auto low = static_cast<uint32_t>(amount);
    const uint32_t carry = atomicAdd_block(&halves[0], low) + low < low ? 1 : 0;
    if (const uint32_t high = static_cast<uint32_t>(amount >> 32) + carry; high != 0)
      atomicAdd_block(&halves[1], high);
  }
  static AGENTGPU_LANE void lower(uint32_t& word, uint32_t value) { atomicMin_block(&word, value); }
  static AGENTGPU_LANE bool raise(uint64_t& word, uint64_t value) {
    return get(word) < value && atomicMax_block(native(word), value) < value;
  }
  static AGENTGPU_LANE bool claim(uint32_t& word, uint32_t value) {
    return get(word) == 0 && atomicCAS_block(&word, 0, value) == 0;
  }

  static AGENTGPU_LANE uint32_t acquire(uint32_t& word) {
    return InSystem<uint32_t>(word).load(cuda::memory_order_acquire);
  }
  // It acquires only if the word is no longer `known`. An acquire empties the first-level cache, which a poll
  // that finds nothing should leave alone. Before sm_90, a fence for it would take another trip to the host.
  static AGENTGPU_LANE uint32_t acquire_change(uint32_t& word, [[maybe_unused]] uint32_t known) {
#if __CUDA_ARCH__ >= 900
    const uint32_t value = peek(word);
    if (value != known) asm volatile("fence.acquire.sys;" : : : "memory");
    return value;
#else
    return acquire(word);
#endif
  }
  static AGENTGPU_LANE void release(uint32_t& word, uint32_t value) {
    InSystem<uint32_t>(word).store(value, cuda::memory_order_release);
  }
  // A release waits for the lane's earlier writes to reach the host, so two would take two trips. Unless they
  // must be `in_order`, these share one, and the host may see either first.
  static AGENTGPU_LANE void release_both(uint32_t& first, uint32_t first_value, uint32_t& second,
                                         uint32_t second_value, bool in_order) {
    release_fence();
    poke(first, first_value);
    if (in_order) release_fence();
    poke(second, second_value);
  }
  // For flags and counters, which publish nothing but themselves.
  template <typename T>
  static AGENTGPU_LANE T peek(T& word) {
    return InSystem<T>(word).load(kRelaxed);
  }
  template <typename T>
  static AGENTGPU_LANE void poke(T& word, T value) {
    InSystem<T>(word).store(value, kRelaxed);
  }
  // For a word in device memory that several blocks change.
  static AGENTGPU_LANE bool replace(uint64_t& word, uint64_t& expected, uint64_t value) {
    return cuda::atomic_ref<uint64_t, cuda::thread_scope_device>(word).compare_exchange_strong(
        expected, value, kRelaxed);
  }
  static AGENTGPU_LANE void full_fence() {
    cuda::atomic_thread_fence(cuda::memory_order_seq_cst, cuda::thread_scope_system);
  }
  static AGENTGPU_LANE void release_fence() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.release.sys;" : : : "memory");  // libcu++'s would acquire too.
#else
    cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
#endif
  }

  template <typename Fill>
  static AGENTGPU_LANE void copy_out(shm::DecisionSlot& to, bool may_join, Fill fill) {
    shm::DecisionHead head{};
    fill(head);
    write_slot(to, head, may_join);
  }

  static AGENTGPU_LANE uint32_t lowest_bit(uint64_t bits) { return __ffsll(static_cast<int64_t>(bits)) - 1; }
  static AGENTGPU_LANE uint32_t find_tag(const uint16_t* tags, uint16_t tag) {
    constexpr uint64_t kOnes = 0x0001'0001'0001'0001;
    // The lowest bit that it sets is in the first tag that is equal.
    const auto equal = [&](uint64_t four) {
      const uint64_t differences = four ^ tag * kOnes;
      return (differences - kOnes) & ~differences & kOnes << 15;
    };
    const ulonglong2 eight = *reinterpret_cast<const ulonglong2*>(tags);
    const uint64_t first = equal(eight.x);
    const uint64_t second = equal(eight.y);
    if ((first | second) != 0) return (first != 0 ? 0 : 4) + lowest_bit(first != 0 ? first : second) / 16;
    uint32_t place = 8;  // Few buckets are this full.
    while (place < kTagsMax && tags[place] != tag) ++place;
    return place;
  }
  static AGENTGPU_LANE void prefetch(const void*) {}
  static AGENTGPU_LANE void prefetch_own(const void* address) {
    asm volatile("prefetch.L2 [%0];" : : "l"(address));
  }
  static AGENTGPU_LANE void prefetch_to_write(const void*) {}

  static AGENTGPU_LANE int64_t timer_ns() { return static_cast<int64_t>(cuda::ptx::get_sreg_globaltimer()); }
  static AGENTGPU_LANE int64_t now_ns(FollowingClock& clock, int64_t host_ns) {
    return clock.now_ns(timer_ns(), host_ns);
  }

 private:
  template <typename T>
  using InBlock = cuda::atomic_ref<T, cuda::thread_scope_block>;
  template <typename T>
  using InSystem = cuda::atomic_ref<T, cuda::thread_scope_system>;
  static constexpr auto kRelaxed = cuda::memory_order_relaxed;

  template <typename T>
  static AGENTGPU_LANE auto* native(T& word) {
    return reinterpret_cast<std::conditional_t<sizeof(T) == 8, unsigned long long, T>*>(&word);
  }

  [[nodiscard]] AGENTGPU_LANE bool is_narrow() const { return lanes_ == kWarpLanes; }
  AGENTGPU_LANE void barrier() const {
    if (is_narrow()) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  // A barrier that gives every lane the first one's word.
  AGENTGPU_LANE uint32_t broadcast(uint32_t word) {
    if (is_narrow()) {
      __syncwarp();
      return __shfl_sync(kWholeWarp, word, 0);
    }
    turn_ ^= 1;
    if (threadIdx.x == 0) storage_.decided[turn_] = word;
    __syncthreads();
    return storage_.decided[turn_];
  }

  template <typename Value, typename Place>
  AGENTGPU_LANE uint32_t scan_together(uint32_t count, Value value, Place place) const {
    uint32_t total = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += lanes_) {
      const uint32_t i = first + threadIdx.x;
      const uint32_t own = i < count ? value(i) : 0;
      const uint32_t so_far = count == 1 ? own : sum_so_far(own);
      uint32_t before = total + so_far - own;
      if (is_narrow()) {
        __syncwarp();  // A shuffle orders no memory, and `place` may read what another lane's `value` wrote.
        total += __shfl_sync(kWholeWarp, so_far, count == 1 ? 0 : kWarpLanes - 1);
      } else {
        const uint32_t warp = own_thread() / kWarpLanes;
        auto& warp_sums = storage_.warp_sums[first / kLanes % 2];
        if (own_lane() == kWarpLanes - 1) warp_sums[warp] = so_far;
        __syncthreads();
        const uint32_t warp_sum = own_lane() < kLanes / kWarpLanes ? warp_sums[own_lane()] : 0;
        const uint32_t warps_so_far = sum_so_far(warp_sum);
        before += __shfl_sync(kWholeWarp, warps_so_far - warp_sum, warp);
        total += __shfl_sync(kWholeWarp, warps_so_far, kWarpLanes - 1);
      }
      if (i < count) place(i, before, own);
    }
    barrier();
    return total;
  }

  Storage& storage_;
  uint32_t lanes_ = kLanes;
  uint32_t turn_ = 0;
};

}  // namespace agentgpu::device

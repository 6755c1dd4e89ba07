// The team of one thread block. Words that lanes share have block scope; those in host memory have
// system scope, and are only ever loaded and stored.
#pragma once

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_scan.cuh>
#include <cuda/atomic>
#include <cuda/ptx>

#include "device/cuda/clock.hpp"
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

 private:
  static constexpr int kItemsPerLane = kSteps / kLanes;
  using Scan = cub::BlockScan<uint32_t, kLanes, cub::BLOCK_SCAN_WARP_SCANS>;
  static constexpr uint32_t kWarp = 32;
  using WarpScan = cub::WarpScan<uint32_t, kWarp>;
  using Sort = cub::BlockRadixSort<uint32_t, kLanes, kItemsPerLane, uint16_t>;

 public:
  struct Storage {
    union {
      Scan::TempStorage scan;
      Sort::TempStorage sort;
      WarpScan::TempStorage warp_scan;
      uint32_t unsorted_keys[kSteps];
    };
    // By position after `sort`: the key, the item, and where the run of that key starts.
    uint32_t keys[kSteps];
    uint16_t items[kSteps];
    uint16_t starts[kSteps];
  };

  AGENTGPU_LANE explicit CudaTeam(Storage& storage) : storage_(storage) {}

  template <typename Action>
  AGENTGPU_LANE void one(Action action) const {
    if (threadIdx.x == 0) action();
    barrier();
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
    lanes_ = is_little ? kWarp : kLanes;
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
    each(count, [&](uint32_t i) { action(i, 1); });
  }

  template <typename Source>
  AGENTGPU_LANE void copy(uint32_t count, shm::InputSlot* to, Source source) const {
    copy_slots(count, to, source, threadIdx.x, lanes_);
    barrier();
  }
  // The first warp, which has all of a small section, goes straight on.
  template <typename Source>
  AGENTGPU_LANE void copy_aside(uint32_t count, shm::InputSlot* to, Source source) const {
    const uint32_t spared = is_narrow() ? 0 : kWarp;
    if (threadIdx.x >= spared) copy_slots(count, to, source, threadIdx.x - spared, lanes_ - spared);
  }

  template <typename Value, typename Place>
  AGENTGPU_LANE uint32_t scan(uint32_t count, Value value, Place place) {
    uint32_t total = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += lanes_) {
      const uint32_t i = first + threadIdx.x;
      const uint32_t own = i < count ? value(i) : 0;
      uint32_t before = 0;
      uint32_t sum = 0;
      if (is_narrow()) {
        __syncwarp();  // A shuffle orders no memory, and `place` may read what another lane's `value` wrote.
        WarpScan(storage_.warp_scan).ExclusiveSum(own, before, sum);
      } else {
        Scan(storage_.scan).ExclusiveSum(own, before, sum);
      }
      if (i < count) place(i, total + before, own);
      total += sum;
      barrier();
    }
    return total;
  }

  template <typename Key, typename Link>
  AGENTGPU_LANE void chain(uint32_t count, Key key, Link link) {
    if (count < 2) return;
    sort(count, kChainKeyBits, key);
    each(count, [&](uint32_t at) {
      const uint32_t rank = at - storage_.starts[at];
      if (rank > 0) link(storage_.items[at], rank, storage_.items[at - 1]);
    });
  }

  template <typename Key, typename Place, typename Done>
  AGENTGPU_LANE void group(uint32_t count, Key key, Place place, Done done) {
    sort(count, kGroupKeyBits, key);
    each(count, [&](uint32_t at) {
      place(storage_.items[at], at);
      if (at + 1 == count || storage_.starts[at + 1] == at + 1)
        done(storage_.keys[at], at + 1 - storage_.starts[at]);
    });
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
  template <typename T>
  static AGENTGPU_LANE T add(T& word, T amount) {
    return InBlock<T>(word).fetch_add(amount, kRelaxed);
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
  static AGENTGPU_LANE void lower(uint32_t& word, uint32_t value) {
    InBlock<uint32_t>(word).fetch_min(value, kRelaxed);
  }
  static AGENTGPU_LANE bool raise(uint64_t& word, uint64_t value) {
    return get(word) < value && InBlock<uint64_t>(word).fetch_max(value, kRelaxed) < value;
  }
  static AGENTGPU_LANE bool claim(uint32_t& word, uint32_t value) {
    uint32_t empty = 0;
    return get(word) == 0 && InBlock<uint32_t>(word).compare_exchange_strong(empty, value, kRelaxed);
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
  static AGENTGPU_LANE uint32_t find_tag(const uint8_t* tags, uint8_t tag) {
    const uint4 all = *reinterpret_cast<const uint4*>(tags);
    const auto equal = [&](uint32_t four) -> uint64_t { return __vcmpeq4(four, tag * 0x0101'0101U); };
    const uint64_t first = equal(all.x) | equal(all.y) << 32;
    const uint64_t last = equal(all.z) | equal(all.w) << 32;
    return first != 0 ? lowest_bit(first) / 8 : last != 0 ? 8 + lowest_bit(last) / 8 : kTagsMax;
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

  [[nodiscard]] AGENTGPU_LANE bool is_narrow() const { return lanes_ == kWarp; }
  AGENTGPU_LANE void barrier() const {
    if (is_narrow()) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  // Up to here, counting the smaller keys takes fewer barriers than the passes of a radix sort.
  static constexpr uint32_t kFewItems = 64;

  // A stable sort of the items by key, into the storage.
  template <typename Key>
  AGENTGPU_LANE void sort(uint32_t count, int key_bits, Key key) {
    AGENTGPU_ASSERT(count <= kSteps);
    if (count <= kFewItems || is_narrow()) return sort_few(count, key);
    mark<Mark::kRadixSort>();
    uint32_t keys[kItemsPerLane];
    uint16_t items[kItemsPerLane];
    const uint32_t first = threadIdx.x * kItemsPerLane;
    for (int k = 0; k < kItemsPerLane; ++k) {
      items[k] = static_cast<uint16_t>(first + k);
      keys[k] = first + k < count ? key(first + k) : UINT32_MAX;  // Stability keeps the padding last.
    }
    Sort(storage_.sort).Sort(keys, items, 0, key_bits);
    for (int k = 0; k < kItemsPerLane; ++k) {
      storage_.keys[first + k] = keys[k];
      storage_.items[first + k] = items[k];
    }
    __syncthreads();

    uint32_t starts[kItemsPerLane];
    for (int k = 0; k < kItemsPerLane; ++k) {
      starts[k] = first + k > 0 && storage_.keys[first + k - 1] != keys[k] ? first + k : 0;
    }
    Scan(storage_.scan).InclusiveScan(starts, starts, [](uint32_t a, uint32_t b) { return a < b ? b : a; });
    for (int k = 0; k < kItemsPerLane; ++k) storage_.starts[first + k] = static_cast<uint16_t>(starts[k]);
    __syncthreads();
  }

  template <typename Key>
  AGENTGPU_LANE void sort_few(uint32_t count, Key key) {
    each(count, [&](uint32_t i) { storage_.unsorted_keys[i] = key(i); });
    each(count, [&](uint32_t i) {
      const uint32_t own = storage_.unsorted_keys[i];
      uint32_t start = 0;
      uint32_t rank = 0;
      for (uint32_t other = 0; other < count; ++other) {
        start += storage_.unsorted_keys[other] < own ? 1 : 0;
        rank += storage_.unsorted_keys[other] == own && other < i ? 1 : 0;
      }
      storage_.keys[start + rank] = own;
      storage_.items[start + rank] = static_cast<uint16_t>(i);
      storage_.starts[start + rank] = static_cast<uint16_t>(start);
    });
  }

  Storage& storage_;
  uint32_t lanes_ = kLanes;
};

}  // namespace agentgpu::device

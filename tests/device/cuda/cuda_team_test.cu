// The kernel's team by itself, with the numbers and keys that no test of the scheduler is sure to give it.
#include <doctest/doctest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "device/cuda/cuda_team.cuh"

namespace agentgpu::device {
namespace {

__global__ void count_in_every_lane(uint64_t start, uint64_t amount, uint64_t* result) {
  __shared__ uint64_t counter;
  if (threadIdx.x == 0) counter = start;
  __syncthreads();
  CudaTeam::count(counter, amount);
  __syncthreads();
  if (threadIdx.x == 0) *result = counter;
}

// Runs `launch(on_device, stream)` on a copy of `data`, and returns what became of that.
template <typename Data, typename Launch>
Data on_device(Data data, Launch launch) {
  cudaStream_t stream = nullptr;
  Data* copy = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaMalloc(&copy, sizeof data);
  cudaMemcpyAsync(copy, &data, sizeof data, cudaMemcpyHostToDevice, stream);
  launch(copy, stream);
  while (cudaStreamQuery(stream) == cudaErrorNotReady) {
  }
  REQUIRE(cudaMemcpyAsync(&data, copy, sizeof data, cudaMemcpyDeviceToHost, stream) == cudaSuccess);
  cudaFree(copy);
  cudaStreamDestroy(stream);
  return data;
}

uint64_t counted(uint64_t start, uint64_t amount) {
  return on_device(uint64_t{0}, [&](uint64_t* result, cudaStream_t stream) {
    count_in_every_lane<<<1, CudaTeam::kLanes, 0, stream>>>(start, amount, result);
  });
}

TEST_CASE("a counter carries into its upper half, and borrows from it") {
  constexpr uint64_t kHalf = uint64_t{1} << 32;
  for (const uint64_t start : {uint64_t{0}, kHalf - 100, kHalf + 100, 7 * kHalf - 1}) {
    for (const uint64_t amount : {uint64_t{0}, uint64_t{1}, -uint64_t{1}, kHalf - 1, kHalf + 3}) {
      CAPTURE(start);
      CAPTURE(amount);
      CHECK(counted(start, amount) == start + CudaTeam::kLanes * amount);
    }
  }
}

constexpr uint32_t kRanks = 5;
constexpr uint32_t kUnlinked = UINT32_MAX;
constexpr uint32_t kLeftOut = UINT32_MAX - 1;

constexpr uint32_t group_key(uint32_t key) { return key % (1U << kGroupKeyBits); }

struct Items {
  uint32_t count;
  bool is_narrow;
  uint32_t total;
  std::array<uint32_t, kStepsMax> keys;
  std::array<uint32_t, kStepsMax> sums;
  std::array<uint32_t, kStepsMax> links;
  std::array<uint32_t, kStepsMax> grouped;
  std::array<uint32_t, 1 << kGroupKeyBits> sizes;
};

// Twice, since each collective must leave the storage fit for the next.
__global__ void run_collectives(Items* items) {
  __shared__ CudaTeam::Storage storage;
  CudaTeam team(storage);
  const uint32_t count = team.agree([&] { return items->count; });
  const auto key = [&](uint32_t i) { return items->keys[i]; };
  if (team.narrow(items->is_narrow)) {
    for (int lap = 0; lap < 2; ++lap) {
      team.each(count, [&](uint32_t i) { items->links[i] = kUnlinked; });
      team.chain(
          count, key,
          [&](uint32_t i, uint32_t rank) {
            items->links[i] = kLeftOut;
            return rank < kRanks;
          },
          [&](uint32_t i, uint32_t previous) { items->links[i] = previous; });
      team.group(
          count, [&](uint32_t i) { return group_key(key(i)); },
          [&](uint32_t i, uint32_t position) { items->grouped[position] = i; },
          [&](uint32_t own, uint32_t size) { items->sizes[own] += size; });
      const uint32_t total =
          team.scan(count, key, [&](uint32_t i, uint32_t sum, uint32_t) { items->sums[i] = sum; });
      if (threadIdx.x == (items->is_narrow ? kWarpLanes : CudaTeam::kLanes) - 1) items->total = total;
    }
  }
  team.widen();
}

void check_collectives(const std::vector<uint32_t>& keys, bool is_narrow) {
  Items items{.count = static_cast<uint32_t>(keys.size()), .is_narrow = is_narrow};
  std::ranges::copy(keys, items.keys.begin());
  items = on_device(items, [](Items* copy, cudaStream_t stream) {
    run_collectives<<<1, CudaTeam::kLanes, 0, stream>>>(copy);
  });

  std::map<uint32_t, std::vector<uint32_t>> chains;
  std::map<uint32_t, uint32_t> sizes;
  uint32_t sum = 0;
  for (uint32_t i = 0; i < keys.size(); sum += keys[i++]) {
    std::vector<uint32_t>& earlier = chains[keys[i]];
    const bool is_first = keys[i] == kNoKey || earlier.empty();
    REQUIRE(items.links[i] == (is_first ? kUnlinked : earlier.size() < kRanks ? earlier.back() : kLeftOut));
    REQUIRE(items.sums[i] == sum);
    earlier.push_back(i);
    ++sizes[group_key(keys[i])];
  }
  REQUIRE(items.total == sum);
  for (const auto& [key, size] : sizes) REQUIRE(items.sizes[key] == 2 * size);

  const auto key_at = [&](size_t position) { return group_key(keys.at(items.grouped[position])); };
  size_t runs = 0;
  for (size_t at = 0; at < keys.size(); ++at) runs += at == 0 || key_at(at) != key_at(at - 1) ? 1 : 0;
  REQUIRE(runs == sizes.size());
  REQUIRE(std::set(items.grouped.begin(), items.grouped.begin() + items.count).size() == keys.size());
}

TEST_CASE("the collectives are right for any number of items, whether keys differ, repeat or collide") {
  std::mt19937 random(1);
  for (const uint32_t count : {0, 1, 2, 31, 32, 33, 511, 513, 1024}) {
    for (const uint32_t kinds : {1, 7, 300, 1 << 20}) {
      // With a multiple of the table's size, all keys start their search at one entry.
      for (const uint32_t spacing : {1, 2048, 0x4F1B'BCDD}) {
        CAPTURE(count);
        CAPTURE(kinds);
        CAPTURE(spacing);
        std::vector<uint32_t> keys(count);
        for (uint32_t& key : keys)
          key = random() % 16 == 0 ? kNoKey : static_cast<uint32_t>(random() % kinds) * spacing;
        check_collectives(keys, false);
        if (count <= kFewSteps) check_collectives(keys, true);
      }
    }
  }
}

}  // namespace
}  // namespace agentgpu::device

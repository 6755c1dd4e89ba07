// A team's collectives, spelled out in its own sections.
#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "device/cohorts/waiting_state.hpp"
#include "shm/limits.hpp"

namespace agentgpu::test {

class PlainCollectives {
 public:
  template <typename Team, typename Value, typename Place>
  uint32_t scan(Team& team, uint32_t count, Value value, Place place) {
    team.each(count, [&](uint32_t i) { values_.at(i) = value(i); });
    team.one([&] { std::partial_sum(values_.begin(), values_.begin() + count, sums_.begin() + 1); });
    team.each(count, [&](uint32_t i) { place(i, sums_[i], values_[i]); });
    return team.agree([&] { return sums_[count]; });
  }

  template <typename Team, typename Key, typename Stays, typename Link>
  void chain(Team& team, uint32_t count, Key key, Stays stays, Link link) {
    sort(team, count, UINT32_MAX, key);
    team.each(count, [&](uint32_t at) {
      const uint32_t i = items_[at];
      if (ranks_[at] > 0 && values_[i] != device::kNoKey && stays(i, ranks_[at])) link(i, items_[at - 1]);
    });
  }

  template <typename Team, typename Key, typename Place, typename Done>
  void group(Team& team, uint32_t count, Key key, Place place, Done done) {
    sort(team, count, (1U << device::kGroupKeyBits) - 1, key);
    team.each(count, [&](uint32_t at) {
      place(items_[at], at);
      if (at + 1 == count || ranks_[at + 1] == 0) done(values_[items_[at]], ranks_[at] + 1);
    });
  }

 private:
  // The last is a listing's slice.
  static constexpr uint32_t kItems =
      std::max({device::CohortTables::kGatheredMax, limits::kClients + 1, 8 * device::kStepsMax});

  template <typename Team, typename Key>
  void sort(Team& team, uint32_t count, uint32_t key_max, Key key) {
    team.each(count, [&](uint32_t i) {
      values_.at(i) = key(i);
      if (values_[i] > key_max) std::abort();
    });
    team.one([&] {
      std::iota(items_.begin(), items_.begin() + count, 0);
      std::stable_sort(items_.begin(), items_.begin() + count,
                       [&](uint32_t a, uint32_t b) { return values_[a] < values_[b]; });
      for (uint32_t at = 0; at < count; ++at) {
        ranks_[at] = at > 0 && values_[items_[at]] == values_[items_[at - 1]] ? ranks_[at - 1] + 1 : 0;
      }
    });
  }

  std::array<uint32_t, kItems> values_{};
  std::array<uint32_t, kItems + 1> sums_{};
  std::array<uint32_t, kItems> items_{};
  std::array<uint32_t, kItems> ranks_{};
};

}  // namespace agentgpu::test

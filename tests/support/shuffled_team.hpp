// One thread that takes each section's items in a seeded random order, to find what depends on lane
// order. Its rounds are small, so that windows and waves are cut all the time. Each strip takes any of the
// processor's vector units, where the CPU team takes only the widest.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "device/cpu/cpu_team.hpp"
#include "tests/support/plain_collectives.hpp"

namespace agentgpu::test {

class ShuffledTeam : public device::CpuTeam {
 public:
  static constexpr uint32_t kSteps = 64;
  static constexpr uint32_t kStrip = 13;
  static constexpr uint32_t kWaves = 3;
  static constexpr uint32_t kManyPorts = 2;

  explicit ShuffledTeam(uint64_t seed) : random_(seed) {}

  template <typename Action>
  void each(uint32_t count, Action action) {
    std::vector<uint32_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    for (const uint32_t i : order) action(i);
  }

  template <typename Early, typename Late>
  void pipeline(uint32_t count, Early early, Late late) {
    each(count, early);
    each(count, late);
  }

  template <typename Action>
  void strips(uint32_t count, Action action) {
    each((count + kStrip - 1) / kStrip,
         [&](uint32_t i) { action(i * kStrip, std::min(kStrip, count - i * kStrip)); });
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): teams are template arguments.
  void run_strip(device::Strip& strip) const {
    const std::span units = device::vector_units();
    units[random_() % units.size()](strip);
  }

  template <typename Value, typename Place>
  uint32_t scan(uint32_t count, Value value, Place place) {
    return collectives_.scan(*this, count, value, place);
  }
  template <typename Key, typename Stays, typename Link>
  void chain(uint32_t count, Key key, Stays stays, Link link) {
    collectives_.chain(*this, count, key, stays, link);
  }
  template <typename Key, typename Place, typename Done>
  void group(uint32_t count, Key key, Place place, Done done) {
    collectives_.group(*this, count, key, place, done);
  }

 private:
  mutable std::mt19937_64 random_;
  PlainCollectives collectives_;
};

// With the kernel's sizes, and so through its branches of the scheduler. The sanitizers then see what the
// emulator can't: an index that leaves its array but not its allocation, or an overflow.
class KernelShapedTeam : public ShuffledTeam {
 public:
  static constexpr uint32_t kSteps = device::kStepsMax;
  static constexpr uint32_t kStrip = 1;
  static constexpr uint32_t kWaves = 8;

  using ShuffledTeam::ShuffledTeam;

  template <typename Action>
  void strips(uint32_t count, Action action) {
    each(count, [&](uint32_t i) { action(i, 1); });
  }

  template <typename Target, typename Source>
  void copy(uint32_t count, Target target, Source source) {
    each(count, [&](uint32_t i) { copy_in(target(i), *source(i)); });
  }
};

}  // namespace agentgpu::test

// When to spin and when to sleep, on a clock that the test moves.
#include "shm/spin_policy.hpp"

#include <doctest/doctest.h>

#include <cmath>
#include <random>

namespace agentgpu::test {
namespace {

using shm::SpinPolicy;

constexpr int64_t kWindowNs = shm::kThreadSpinWindowNs;

// One who looks for work every microsecond, for as long as the policy lets it.
class Waiter {
 public:
  // Returns whether the work found it spinning. A sleeper hears of it only after `wake_ns`.
  bool wait(int64_t gap_ns, int64_t wake_ns = 0) {
    const int64_t start_ns = now_ns_;
    for (; now_ns_ < start_ns + gap_ns; now_ns_ += 1000) {
      policy_.note_idle(now_ns_, kWindowNs);
      if (policy_.should_sleep()) break;
    }
    const bool has_slept = policy_.should_sleep();
    spun_ns += now_ns_ - start_ns;
    ++(has_slept ? sleeps : catches);
    if (has_slept && now_ns_ > start_ns) ++misses;
    if (has_slept) now_ns_ = start_ns + gap_ns + wake_ns;
    policy_.note_arrival();
    return !has_slept;
  }

  void wait_often(int times, int64_t gap_ns) {
    for (int i = 0; i < times; ++i) wait(gap_ns);
  }

  static Waiter after_poisson(double per_second, int events) {
    Waiter waiter;
    std::mt19937_64 random(1);
    for (int i = 0; i < events; ++i) {
      const double uniform = std::ldexp(static_cast<double>(random() >> 11), -53);
      waiter.wait(1 + std::llround(-std::log1p(-uniform) * 1e9 / per_second));
    }
    return waiter;
  }

  int64_t spun_ns = 0;
  int64_t sleeps = 0;
  int64_t catches = 0;
  int64_t misses = 0;

 private:
  static SpinPolicy after_work() {
    SpinPolicy policy{};
    policy.note_busy();
    return policy;
  }

  SpinPolicy policy_ = after_work();
  int64_t now_ns_ = 0;
};

TEST_CASE("a spin starts at the first idle look after work, and lasts for the window") {
  SpinPolicy policy{};
  policy.note_idle(0, kWindowNs);
  CHECK(policy.should_sleep());
  policy.note_arrival();
  CHECK_FALSE(policy.should_sleep());
  policy.note_idle(1'000'000, kWindowNs);
  policy.note_idle(1'000'000 + kWindowNs - 1, kWindowNs);
  CHECK_FALSE(policy.should_sleep());
  policy.note_idle(1'000'000 + kWindowNs, kWindowNs);
  CHECK(policy.should_sleep());
}

TEST_CASE("a client that answers at once never finds a spinner asleep, though it stalls now and then") {
  Waiter waiter;
  for (int i = 0; i < 100; ++i) {
    waiter.wait_often(3, 2000);
    waiter.wait(10'000'000);
  }
  CHECK(waiter.catches == 300);
}

TEST_CASE("a client that takes most of the window to answer is still waited for") {
  Waiter waiter;
  for (int i = 0; i < 100; ++i) {
    waiter.wait_often(20, kWindowNs - 5000);
    waiter.wait_often(2, 1'000'000);
  }
  CHECK(waiter.catches == 2000);
}

TEST_CASE("sparse arrivals cost a few microseconds of spinning each, and dense ones few sleeps") {
  constexpr int kEvents = 20'000;
  CHECK(Waiter::after_poisson(100, kEvents).spun_ns < kEvents * 1500);
  CHECK(Waiter::after_poisson(1000, kEvents).spun_ns < kEvents * 1500);
  CHECK(Waiter::after_poisson(11'000, kEvents).spun_ns < kEvents * 3500);
  CHECK(Waiter::after_poisson(100'000, kEvents).sleeps < kEvents / 50);
}

TEST_CASE("at any rate, the spins in vain are paid for by catches and by sleeps") {
  for (const double per_second : {5e3, 1e4, 1.5e4, 2e4, 3e4, 5e4}) {
    const Waiter waiter = Waiter::after_poisson(per_second, 20'000);
    CHECK(waiter.misses > 0);
    CHECK(waiter.misses <=
          1 + waiter.catches / SpinPolicy::kCatchesPerMiss + waiter.sleeps / SpinPolicy::kSleepsPerMiss);
  }
}

TEST_CASE("when a busy spell ends, spinning stops after a few gaps, however long the spell was") {
  Waiter waiter;
  waiter.wait_often(100'000, 1000);
  waiter.spun_ns = 0;
  waiter.wait_often(SpinPolicy::kSleepsPerMiss, 1'000'000);
  CHECK(waiter.spun_ns == (SpinPolicy::kSavedMissesMax + 1) * kWindowNs);
}

TEST_CASE("spinning starts again, even if wake-ups are so slow that every gap looks long") {
  Waiter waiter;
  waiter.wait(1'000'000);
  int sleeps = 0;
  while (!waiter.wait(2000, 10 * kWindowNs)) REQUIRE(++sleeps <= SpinPolicy::kSleepsPerMiss);
  CHECK(sleeps == SpinPolicy::kSleepsPerMiss);
  CHECK(waiter.wait(2000));
}

TEST_CASE("work that comes without a gap, or that would have needed no wake-up, earns no spinning") {
  SpinPolicy policy{};
  for (int i = 0; i < 100; ++i) {
    policy.note_arrival();
    policy.note_idle(0, kWindowNs);
    policy.note_busy();
  }
  policy.note_idle(0, kWindowNs);
  policy.note_idle(kWindowNs, kWindowNs);
  policy.note_busy();
  policy.note_idle(kWindowNs, kWindowNs);
  CHECK(policy.should_sleep());
}

}  // namespace
}  // namespace agentgpu::test

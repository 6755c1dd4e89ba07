#include <algorithm>
#include <numeric>
#include <set>

#include "tests/emulator/tests/harness.hpp"

namespace agentgpu::emulator {
namespace {

template <typename Expected>
void check_each_thread(std::string_view body, uint32_t threads, Expected expected) {
  CAPTURE(body);
  under_every_schedule([&](Harness& harness) {
    const std::vector<uint64_t> words = harness.run(body, threads);
    for (uint32_t t = 0; t < threads; ++t)
      REQUIRE_MESSAGE(words[t] == static_cast<uint64_t>(expected(t)), "thread ", t);
  });
}

TEST_CASE("each lane goes its own way through nested loops and branches") {
  // The sum of the odd numbers below t, each counted up to.
  constexpr std::string_view kBody = R"(
    mov.u32 %r0, 0; mov.u32 %r1, 0; bra test;
    next: add.u32 %r1, %r1, 1;
    test: setp.ge.u32 %p0, %r1, %t; @%p0 bra done;
    and.b32 %r2, %r1, 1; setp.ne.u32 %p1, %r2, 0; @!%p1 bra next;
    mov.u32 %r3, %r1;
    count: add.u32 %r0, %r0, 1; sub.u32 %r3, %r3, 1; setp.ne.u32 %p2, %r3, 0; @%p2 bra count;
    bra next;
    done: st.u32 [%own], %r0;)";
  check_each_thread(kBody, 40, [](uint32_t t) { return t / 2 * (t / 2); });
}

TEST_CASE("a guarded instruction leaves the other lanes' values") {
  check_each_thread(R"(mov.u32 %r0, 5; setp.lt.u32 %p0, %t, 3; @%p0 mov.u32 %r0, 6; setp.eq.u32 %p0, %t, 9;
                       @%p0 mov.u32 %r0, %t; setp.eq.u32 %p0, %t, 10; @%p0 ret; st.u32 [%own], %r0;)",
                    32, [](uint32_t t) {
                      return t < 3 ? 6 : t == 9 ? 9 : t == 10 ? 0 : 5;
                    });
}

TEST_CASE("in step, lanes meet again where their paths join, wherever the code has that") {
  Harness harness;
  harness.device.schedule = Schedule::kInStep;
  const auto words = harness.run(R"(
    mov.u32 %r1, 0; bra loop;
    joined: activemask.b32 %r0; add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 3; @%p1 bra loop;
    st.v2.u32 [%own], {%r0, %r2}; ret;
    loop: setp.lt.u32 %p0, %t, 8; @%p0 bra few; activemask.b32 %r2; bra joined;
    few: activemask.b32 %r2; bra joined;)",
                                 32);
  CHECK(words[0] == 0x0000'00FF'FFFF'FFFF);
  CHECK(words[8] == 0xFFFF'FF00'FFFF'FFFF);
}

TEST_CASE("a seed fixes the order of lanes and warps, and other seeds give others") {
  const auto order = [](uint64_t seed, Schedule schedule) {
    Harness harness;
    harness.device.machine.random.seed(seed);
    harness.device.schedule = schedule;
    auto words = harness.run("atom.add.u32 %r0, [%dev+1024], 1; st.u32 [%own], %r0;", 64);
    words.resize(64);
    return words;
  };
  std::set<std::vector<uint64_t>> orders;
  for (uint64_t seed = 0; seed < 10; ++seed) {
    CHECK(order(seed, Schedule::kRandomLanes) == order(seed, Schedule::kRandomLanes));
    CHECK(std::ranges::is_permutation(order(seed, Schedule::kRandomWarps), order(0, Schedule::kInStep)));
    orders.insert(order(seed, Schedule::kRandomWarps));
  }
  CHECK(orders.size() > 5);
}

TEST_CASE("under the loosest schedule a warp falls apart without a branch") {
  Harness harness;
  harness.device.schedule = Schedule::kRandomLanes;
  const auto words = harness.run(R"(mov.u32 %r1, 0; mov.u32 %r2, -1;
    again: activemask.b32 %r0; and.b32 %r2, %r2, %r0; add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 1000; @%p0 bra again;
    st.u32 [%own], %r2;)",
                                 32);
  CHECK(words[0] != kAllLanes);
}

TEST_CASE("a match gives each lane those of its warp that have its value") {
  check_each_thread("and.b32 %r1, %t, 3; match.any.sync.b32 %r0, %r1, -1; st.u32 [%own], %r0;", 64,
                    [](uint32_t t) { return 0x1111'1111U << t % 4; });
}

TEST_CASE("a shuffle reads within its segment, and says whether it could") {
  const auto shuffled = [](const char* mode, const char* operands) {
    return fmt::format(
        "shfl.sync.{}.b32 %r0|%p0, %t, {}, -1; selp.u32 %r1, 0, 100, %p0; add.u32 %r0, %r0, %r1;"
        "st.u32 [%own], %r0;",
        mode, operands);
  };
  check_each_thread(shuffled("up", "2, 0"), 32, [](uint32_t t) { return t < 2 ? t + 100 : t - 2; });
  check_each_thread(shuffled("up", "1, 0x1800"), 32, [](uint32_t t) { return t % 8 == 0 ? t + 100 : t - 1; });
  check_each_thread(shuffled("down", "3, 31"), 32, [](uint32_t t) { return t > 28 ? t + 100 : t + 3; });
  check_each_thread(shuffled("bfly", "5, 31"), 32, [](uint32_t t) { return t ^ 5; });
  check_each_thread(shuffled("idx", "6, 0x1C1F"), 32, [](uint32_t t) { return t / 4 * 4 + 2; });
}

TEST_CASE("lanes shuffle in sets of their own, also from different instructions") {
  check_each_thread(R"(and.b32 %r1, %t, 28; shl.b32 %r1, 15, %r1; and.b32 %r2, %t, 1; setp.eq.u32 %p0, %r2, 0;
    @%p0 bra even; shfl.sync.bfly.b32 %r0, 77, 1, 31, %r1; bra done;
    even: shfl.sync.bfly.b32 %r0, %t, 1, 31, %r1;
    done: st.u32 [%own], %r0;)",
                    32, [](uint32_t t) { return t % 2 == 0 ? 77 : t - 1; });
}

TEST_CASE("a barrier hands shared memory from thread to thread, and can count votes") {
  check_each_thread(R"(mov.u32 %r0, tile; add.u32 %r1, %r0, %t; st.shared.u8 [%r1], %t;
    setp.lt.u32 %p0, %t, 35; bar.red.popc.u32 %r3, 0, %p0;
    sub.u32 %r1, 69, %t; add.u32 %r1, %r1, %r0; cvt.u64.u32 %rd0, %r1; cvta.shared.u64 %rd0, %rd0;
    ld.u8 %r2, [%rd0]; add.u32 %r2, %r2, %r3; st.u32 [%own], %r2;)",
                    70, [](uint32_t t) { return 69 - t + 35; });
}

TEST_CASE("loads extend by their type, and vectors lie in order") {
  const auto words = Harness().run(R"(st.v4.u16 [%dev], {0x80FF, 2, 3, 4};
    ld.s8 %rd0, [%dev+1]; ld.u8 %rd1, [%dev+1]; st.v2.u64 [%dev+16], {%rd0, %rd1};
    ld.v2.u32 {%rd0, %rd1}, [%dev]; st.v2.u64 [%dev+32], {%rd1, %rd0};)");
  CHECK(std::vector(words.begin(), words.begin() + 6) ==
        std::vector<uint64_t>{0x4'0003'0002'80FF, 0, ~uint64_t{0x7F}, 0x80, 0x4'0003, 0x2'80FF});
}

TEST_CASE("atomics of several blocks all count") {
  under_every_schedule([](Harness& harness) {
    const auto words = harness.run(R"(atom.add.u64 %rd0, [%dev], 3; mad.lo.u32 %r0, %b, 100, %t;
      atom.max.u32 %r1, [%dev+8], %r0; neg.s32 %r0, %r0; atom.min.s32 %r1, [%dev+16], %r0;
      atom.cas.b32 %r1, [%dev+24], 0, 9; setp.eq.u32 %p0, %r1, 0; @%p0 atom.add.u32 %r1, [%dev+32], 1;)",
                                   40, 3);
    CHECK(std::vector(words.begin(), words.begin() + 5) ==
          std::vector<uint64_t>{360, 239, uint32_t(-239), 9, 1});
  });
}

TEST_CASE("a block that spins lets the others run") {
  check_passes(R"(setp.eq.u32 %p0, %b, 0; @%p0 st.relaxed.gpu.u32 [%dev], 1;
    spin: ld.relaxed.gpu.u32 %r0, [%dev]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin;)",
               33, 4);
}

TEST_CASE("events are counted, a trap is a fault, and so is a uniform branch that isn't") {
  Harness harness;
  harness.run("pmevent 3; pmevent 3;");
  CHECK(harness.device.machine.events[3] == 2);
  check_faults("trap;", "an assertion failed");
  harness.device.schedule = Schedule::kInStep;
  CHECK_THROWS_WITH(harness.run("setp.eq.u32 %p0, %t, 0; @%p0 bra.uni end; end:", 2),
                    doctest::Contains("uniform branch"));
}

}  // namespace
}  // namespace agentgpu::emulator

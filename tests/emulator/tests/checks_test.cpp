// Each check, with a kernel that it must stop and the nearest one that it must not.
#include <fmt/format.h>

#include "tests/emulator/tests/harness.hpp"

namespace agentgpu::emulator {
namespace {

TEST_CASE("a lane that misses a barrier or a warp collective") {
  check_passes("bar.sync 0; bar.warp.sync -1;", 40);
  check_faults("setp.eq.u32 %p0, %t, 33; @%p0 ret; bar.sync 0;", "lanes 0x00000002 of warp 1 have left", 40);
  const auto parted = [](const char* barrier) {
    return fmt::format("setp.lt.u32 %p0, %t, 32; @%p0 bra other; {0} 0; ret; other: {0} 0;", barrier);
  };
  check_faults(parted("bar.sync"), "misses a barrier, and is at another", 64);
  check_passes(parted("barrier.sync"), 64);
  check_faults("setp.eq.u32 %p0, %t, 5; @!%p0 bar.warp.sync -1; bar.sync 0;", "misses a warp collective", 32);
  check_faults("setp.eq.u32 %p0, %t, 5; @!%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, -1;",
               "misses a warp collective", 32);
  check_faults("shfl.sync.idx.b32 %r0, %t, 0, 31, 1;", "lane 1 is not in its own mask", 2);
  check_faults("shfl.sync.idx.b32 %r0, %t, 7, 31, 3;", "reads lane 7, which is not in its mask", 2);
}

// One thread does the first, and another the second.
std::string between(uint32_t one, const char* first, const char* barrier, uint32_t another,
                    const char* second) {
  return fmt::format("setp.eq.u32 %p0, %t, {}; setp.eq.u32 %p1, %t, {}; @%p0 {}; {} @%p1 {};", one, another,
                     first, barrier, second);
}

TEST_CASE("a race in a block needs two threads, one byte, a write, and no barrier of theirs") {
  constexpr const char* kWrite = "st.u32 [%dev], 1";
  constexpr const char* kRead = "ld.u32 %r0, [%dev]";
  check_faults(between(0, kWrite, "", 1, kRead), "a race within a warp", 64);
  check_faults(between(0, kRead, "", 40, kWrite), "a race between warps", 64);
  check_faults(between(0, kWrite, "bar.warp.sync -1;", 40, kWrite), "a race between warps", 64);
  check_faults(between(0, kWrite, "shfl.sync.idx.b32 %r1, %t, 0, 31, -1;", 1, kRead), "a race within a warp",
               64);
  check_faults(between(0, "st.shared.u8 [tile+3], 1", "", 1, "st.shared.u32 [tile], 1"),
               "of shared memory, tile", 64);
  check_faults(between(0, "st.v4.u32 [%dev], {1, 2, 3, 4}", "", 1, "ld.u8 %r0, [%dev+15]"), "a race", 64);
  check_faults("st.u32 [%dev], 1;", "a race within a warp", 2);

  check_passes(between(0, kWrite, "", 0, kRead), 64);
  check_passes(between(0, kRead, "", 1, kRead), 64);
  check_passes(between(0, "st.u8 [%dev], 1", "", 1, "st.u8 [%dev+1], 1"), 64);
  check_passes(between(0, kWrite, "bar.warp.sync -1;", 1, kRead), 64);
  check_passes(between(0, kWrite, "bar.sync 0;", 40, kRead), 64);
}

TEST_CASE("a write races with any one of many earlier readers") {
  check_faults("ld.u32 %r0, [%dev]; bar.warp.sync -1; setp.eq.u32 %p0, %t, 0; @%p0 st.u32 [%dev], 1;",
               "a race between warps", 256);
  check_faults("ld.u32 %r0, [%dev]; setp.eq.u32 %p0, %t, 0; @%p0 st.u32 [%dev], 1;", "a race within a warp",
               32);
}

TEST_CASE("accesses are atomic towards each other only if both are atomic, of one size, and in scope") {
  constexpr const char* kAdd = "atom.cta.add.u32 %r0, [%dev], 1";
  check_passes(between(0, kAdd, "", 40, "ld.relaxed.cta.u32 %r0, [%dev]"), 64);
  check_faults(between(0, kAdd, "", 40, "ld.u32 %r0, [%dev]"), "a race", 64);
  check_faults(between(0, kAdd, "", 40, "atom.cta.add.u64 %rd0, [%dev], 1"), "a race", 64);
  check_passes("atom.add.u32 %r0, [%dev], 1; ld.volatile.u32 %r0, [%dev];", 1, 2);
  check_faults("atom.cta.add.u32 %r0, [%dev], 1;", "a race between blocks", 1, 2);
}

TEST_CASE("no barrier orders two blocks, but the end of a launch does") {
  check_faults(
      "setp.eq.u32 %p0, %b, 0; @%p0 st.u32 [%dev], 1; bar.sync 0; bar.sync 0; @!%p0 ld.u32 %r0, [%dev];",
      "a race between blocks", 1, 2);
  check_passes("st.shared.u32 [tile], 1; ld.u32 %r0, [%dev];", 1, 8);
  Harness harness;
  harness.run("setp.eq.u32 %p0, %b, 0; @%p0 st.u32 [%dev], 1;", 1, 2);
  CHECK(harness.run("setp.eq.u32 %p0, %b, 1; @%p0 st.u32 [%dev], 2;", 1, 2)[0] == 2);
}

TEST_CASE("an access out of bounds, askew, or through a pointer that is not the device's") {
  check_passes("ld.u8 %r0, [%dev+2047]; st.shared.v4.u32 [tile+240], {0, 0, 0, 0}; prefetch.L2 [0];");
  check_faults("ld.u8 %r0, [%dev+2048];", "out of bounds: byte 2048 of 2048 bytes of device memory");
  check_faults("st.u8 [%dev+-1], 0;", "out of bounds: byte -1 of");
  check_faults("st.shared.u8 [tile+256], 0;", "out of bounds: byte 256 of 256 bytes of shared memory");
  check_faults("ld.volatile.u8 %r0, [%host+2048];", "out of bounds");
  check_faults("ld.param.u32 %r0, [dev+8];", "out of bounds");
  check_faults("cvta.shared.u64 %rd0, tile; st.global.u8 [%rd0], 0;", "out of bounds");
  check_faults("ld.u32 %r0, [%dev+2];", "a misaligned access");
  check_faults("ld.v2.u64 {%rd0, %rd1}, [%dev+8];", "a misaligned access");
  check_faults("ld.u32 %r0, [8];", "a null pointer");
  const int on_host = 0;
  check_faults(fmt::format("ld.u32 %r0, [{}];", fmt::ptr(&on_host)), "a host pointer on the device");
}

TEST_CASE("a read of bytes that nothing has written") {
  check_passes("st.u16 [%fresh], 1; st.u16 [%fresh+2], 1; ld.u32 %r0, [%fresh];");
  check_faults("st.u16 [%fresh], 1; ld.u32 %r0, [%fresh];", "uninitialised");
  check_faults("atom.shared.add.u32 %r0, [tile], 1;", "uninitialised");
  check_passes(
      R"(st.shared.u32 [tile], 1; .pragma "used_bytes_mask 15"; ld.shared.v2.u32 {%r0, %r1}, [tile];)");
  check_faults("setp.eq.u32 %p0, %b, 0; @%p0 st.shared.u32 [tile], 1; ld.shared.u32 %r0, [tile];",
               "uninitialised", 1, 2);
}

TEST_CASE("host memory takes only stores, and loads that no cache answers") {
  check_passes("st.u32 [%host], 1; ld.volatile.u32 %r0, [%host]; ld.acquire.sys.u32 %r0, [%host];");
  check_faults("atom.sys.add.u32 %r0, [%host], 1;", "an atomic on host memory");
  for (const char* const load : {"ld", "ld.global.nc", "ld.relaxed.gpu"})
    check_faults(fmt::format("{}.u32 %r0, [%host];", load), "a cacheable read of host memory");
  check_faults("st.release.gpu.u32 [%host], 1;", "leaves out the host");
}

// Thread 0 writes the data, and thread `flagger` then raises a flag. Returns the data as the host finds it
// then.
uint64_t data_at_flag(Harness& harness, const char* ordering, uint32_t flagger, const char* flag_store) {
  harness.launch(fmt::format(R"(setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %t, {}; @%p0 st.u64 [%host], 7; {}
    @%p1 {}.u32 [%host+8], 1; spin: bra spin;)",
                             flagger, ordering, flag_store),
                 64);
  while (harness.host[1] == 0) harness.device.run(10);
  return harness.host[0];
}

TEST_CASE("a store reaches the host before a flag only if a release or a fence follows it") {
  const auto check_data = [](uint64_t data, const char* ordering, uint32_t flagger, const char* flag_store) {
    CAPTURE(std::string_view(ordering));
    Harness harness;
    harness.device.schedule = Schedule::kInStep;
    CHECK(data_at_flag(harness, ordering, flagger, flag_store) == data);
  };
  check_data(7, "", 0, "st.release.sys");
  check_data(7, "fence.acq_rel.sys;", 0, "st.relaxed.sys");
  check_data(7, "bar.sync 0;", 40, "st.release.sys");
  check_data(7, "bar.warp.sync -1;", 1, "st.release.sys");
  check_data(0, "", 0, "st.relaxed.sys");
  check_data(0, "bar.sync 0;", 40, "st.relaxed.sys");
  check_data(0, "fence.sc.gpu;", 0, "st.relaxed.sys");
  check_data(0, "fence.acquire.sys;", 0, "st.relaxed.sys");
  check_data(0, "", 1, "st.release.sys");
}

TEST_CASE("atomic stores to the host overtake each other, and all arrive") {
  int overtaken = 0;
  under_every_schedule([&](Harness& harness) {
    harness.launch("st.relaxed.sys.u32 [%host], 1; st.relaxed.sys.u32 [%host+8], 1; spin: bra spin;");
    while (harness.host[1] == 0) harness.device.run(1);
    overtaken += harness.host[0] == 0 ? 1 : 0;
    harness.device.run(100'000);
    CHECK(harness.host[0] == 1);
  });
  CHECK(overtaken > 0);
}

TEST_CASE("a thread sees its own stores, the last one wins, and the end of a kernel delivers all") {
  Harness harness;
  harness.host[1] = ~uint64_t{0};
  const auto words =
      harness.run(R"(st.u32 [%host], 1; st.relaxed.sys.u32 [%host], 2; ld.volatile.u32 %r0, [%host];
    st.u32 [%dev], %r0; st.u8 [%host+9], 0; st.u16 [%host+12], 0;)");
  CHECK(words[0] == 2);
  CHECK(harness.host[1] == 0xFFFF'0000'FFFF'00FF);
}

}  // namespace
}  // namespace agentgpu::emulator

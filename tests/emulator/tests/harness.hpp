// Runs a few lines of PTX as a kernel.
#pragma once

#include <doctest/doctest.h>

#include <array>
#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/runtime/device.hpp"

namespace agentgpu::emulator {

// A body has registers %p0, %r0 and %rd0 to 9, the shared variable `tile` of 256 bytes, and these:
//   %t, %b    the numbers of its thread and its block
//   %dev      2 KiB of device memory, as zeros; %own is the thread's own 8 bytes of it
//   %fresh    2 KiB that are not initialised
//   %host     `host`
class Harness {
 public:
  static constexpr size_t kWords = 256;

  Harness() {
    device.fill(dev_, std::byte{0}, sizeof host);
    device.register_host(std::as_writable_bytes(std::span(host)));
  }

  static std::string kernel_of(std::string_view body) {
    return fmt::format(R"(.version 8.0
.target sm_90
.address_size 64
.visible .entry test(.param .u64 dev, .param .u64 fresh, .param .u64 host) {{
  .reg .pred %p<10>; .reg .b32 %r<10>, %t, %b; .reg .b64 %rd<10>, %dev, %own, %fresh, %host;
  .shared .align 16 .b8 tile[256];
  mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x;
  ld.param.u64 %dev, [dev]; ld.param.u64 %fresh, [fresh]; ld.param.u64 %host, [host];
  mad.wide.u32 %own, %t, 8, %dev;
  .loc 1 7 0
  {}
  ret;
}}
.file 1 "body.cu")",
                       body);
  }

  void launch(std::string_view body, uint32_t threads = 1, uint32_t blocks = 1) {
    const Module& module = modules_.emplace_back(parse(kernel_of(body)));
    Launch launch{&programs_.emplace_back(module, module.entries.front()), blocks, threads};
    for (const uint64_t address :
         {dev_, fresh_, device.address_of_host(reinterpret_cast<std::byte*>(host.data()))}) {
      const auto bytes = std::bit_cast<std::array<std::byte, 8>>(address);
      launch.arguments.emplace_back(bytes.begin(), bytes.end());
    }
    stream_.queue.push_back({launch});
  }

  // Returns the words at %dev.
  std::vector<uint64_t> run(std::string_view body, uint32_t threads = 1, uint32_t blocks = 1) {
    launch(body, threads, blocks);
    device.run(kPatience);
    REQUIRE_FALSE(device.is_busy());
    std::vector<uint64_t> words(kWords);
    device.download(std::as_writable_bytes(std::span(words)), dev_);
    return words;
  }

  Device device;
  std::array<uint64_t, kWords> host{};

 private:
  static constexpr uint64_t kPatience = 1'000'000;

  std::deque<Module> modules_;
  std::deque<Program> programs_;
  uint64_t dev_ = device.allocate(sizeof host).value();
  uint64_t fresh_ = device.allocate(sizeof host).value();
  Stream& stream_ = device.add_stream();
};

// Calls `test(harness)` with several seeds under each schedule.
template <typename Test>
void under_every_schedule(Test test) {
  for (uint32_t seed = 0; seed < 4 * kSchedules; ++seed) {
    CAPTURE(seed);
    Harness harness;
    harness.device.machine.random.seed(seed);
    harness.device.schedule = static_cast<Schedule>(seed % kSchedules);
    test(harness);
  }
}

// Whatever the order of lanes, it must fault for that cause, and name the source line.
inline void check_faults(std::string_view body, const char* cause, uint32_t threads = 1,
                         uint32_t blocks = 1) {
  CAPTURE(body);
  under_every_schedule([&](Harness& harness) {
    std::string message = "no fault";
    try {
      harness.run(body, threads, blocks);
    } catch (const Fault& fault) {
      message = fault.what();
    }
    CHECK(message.c_str() == doctest::Contains(cause));
    CHECK(message.c_str() == doctest::Contains("at body.cu:7"));
  });
}

inline void check_passes(std::string_view body, uint32_t threads = 1, uint32_t blocks = 1) {
  CAPTURE(body);
  under_every_schedule([&](Harness& harness) { CHECK_NOTHROW(harness.run(body, threads, blocks)); });
}

}  // namespace agentgpu::emulator

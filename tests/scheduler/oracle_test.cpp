// AGENTGPU_SEED sets the first seed, and AGENTGPU_STEPS how many steps each team makes at least.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <cstdlib>

#include "device/cuda_backend.hpp"
#include "tests/scheduler/oracle_harness.hpp"
#include "tests/support/backends.hpp"

namespace agentgpu::test {
namespace {

constexpr int kSkipped = 77;

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = ::secure_getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

template <typename MakeBackend>
void compare(MakeBackend make) {
  const uint64_t wanted = setting("AGENTGPU_STEPS", 1'000'000);
  uint64_t steps = 0;
  for (uint64_t seed = setting("AGENTGPU_SEED", 1); steps < wanted; ++seed) {
    REQUIRE_NOTHROW(steps += compare_with_oracle(seed, make(seed)));
  }
  fmt::print("{} steps match the oracle\n", steps);
}

TEST_CASE("the CPU team decides as the oracle does") {
  compare([](uint64_t) { return make_backend(TeamKind::kCpu); });
}

TEST_CASE("lanes in random order decide as the oracle does") {
  compare([](uint64_t seed) { return make_backend(TeamKind::kShuffled, seed); });
}

TEST_CASE("the kernel's body on threads decides as the oracle does") {
  compare([](uint64_t) { return make_backend(TeamKind::kThreads); });
}

TEST_CASE("the kernel on a GPU decides as the oracle does") {
  std::shared_ptr<device::Gpu> gpu;
  try {
    gpu = device::open_gpu();
  } catch (const device::GpuError& error) {
    fmt::print("skipped: {}\n", error.what());
    std::exit(kSkipped);  // NOLINT(concurrency-mt-unsafe): no other thread runs.
  }
  compare([&](uint64_t) { return device::make_cuda_backend(gpu); });
}

}  // namespace
}  // namespace agentgpu::test

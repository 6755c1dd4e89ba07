// AGENTGPU_ASSERT states what only a bug could make false, never what a client or a file could. It is checked
// in the tests' builds, and costs nothing in the product's.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace agentgpu {

#ifdef AGENTGPU_ASSERTIONS
inline constexpr bool kHasAssertions = true;
#else
inline constexpr bool kHasAssertions = false;
#endif

[[noreturn, gnu::cold]] inline void fail_assertion(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: assertion failed: %s\n", file, line, condition);
  std::abort();
}

}  // namespace agentgpu

#if !defined(AGENTGPU_ASSERTIONS)
#define AGENTGPU_ASSERT(condition) static_cast<void>(noexcept(condition))  // Compiled, but not run.
#elif defined(__CUDA_ARCH__)
// The emulator finds the file and line from the instruction.
#define AGENTGPU_ASSERT(condition) ((condition) ? void() : [] { asm volatile("trap;"); }())
#else
#define AGENTGPU_ASSERT(condition) \
  ((condition) ? void() : ::agentgpu::fail_assertion(#condition, __FILE__, __LINE__))
#endif

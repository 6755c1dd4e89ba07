#pragma once

#include <memory>
#include <vector>

#include "device/host/backend.hpp"

namespace agentgpu::test {

// kKernel is the CUDA backend, on the GPU that the program is linked for: see gpu.hpp.
enum class TeamKind { kCpu, kShuffled, kKernelOnHost, kKernel };

// The host's, or with AGENTGPU_TEST_KERNEL set, the kernel alone.
std::vector<TeamKind> teams();

std::unique_ptr<device::Backend> make_backend(TeamKind team, uint64_t seed = 1);

}  // namespace agentgpu::test

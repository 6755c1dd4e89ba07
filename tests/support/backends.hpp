#pragma once

#include <array>
#include <memory>

#include "device/backend.hpp"

namespace agentgpu::test {

// Every team that runs without a GPU. kThreads is the CUDA backend on a `FakeGpu`.
enum class TeamKind { kCpu, kShuffled, kThreads };
#ifdef AGENTGPU_THREAD_SANITIZED
inline constexpr std::array kTeams{TeamKind::kThreads};  // The others have one thread, and so no races.
#else
inline constexpr std::array kTeams{TeamKind::kCpu, TeamKind::kShuffled, TeamKind::kThreads};
#endif

std::unique_ptr<device::Backend> make_backend(TeamKind team, uint64_t seed = 1);

}  // namespace agentgpu::test

#pragma once

#include <array>
#include <memory>

#include "device/backend.hpp"

namespace agentgpu::test {

// Every team that runs without a GPU. kThreads is the CUDA backend on a `FakeGpu`.
enum class TeamKind { kCpu, kShuffled, kThreads };
inline constexpr std::array kTeams{TeamKind::kCpu, TeamKind::kShuffled, TeamKind::kThreads};

std::unique_ptr<device::Backend> make_backend(TeamKind team, uint64_t seed = 1);

}  // namespace agentgpu::test

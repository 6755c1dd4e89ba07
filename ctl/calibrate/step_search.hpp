// Finds steps that a program really takes, by trying events on the virtual clock.
#pragma once

#include <cstdint>
#include <vector>

#include "ctl/calibrate/session_group.hpp"

namespace agentgpu::ctl::calibrate {

inline constexpr size_t kPathsMax = 16;
// A path's `expected` holds for a trial that ends within this. It is prime, so that no period in a program
// divides it.
inline constexpr int64_t kSteadyNs = 101'000'000;

// A short path to each route that it finds, or else the one to `open`. If any have `expected`, all do.
std::vector<Path> find_paths(const harness::Setup& setup, const program::Program& program);

}  // namespace agentgpu::ctl::calibrate

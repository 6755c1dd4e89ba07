#pragma once

#include <cstdint>
#include <memory>

#include "device/host/backend.hpp"

namespace agentgpu::test {

// Plays one seeded scenario through the real compiler, rings and scheduler. Returns its number of
// steps, or throws at the first difference from the oracle.
uint64_t compare_with_oracle(uint64_t seed, std::unique_ptr<device::Backend> backend);

}  // namespace agentgpu::test

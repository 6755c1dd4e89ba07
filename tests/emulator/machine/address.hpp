// Every allocation, registration and variable is a region with an address range of its own, far from the
// next. So no overrun lands in a neighbour, and no address of the host's is valid on the device or the other
// way.
#pragma once

#include <cstdint>

namespace agentgpu::emulator {

// Generic addresses: a tag that no host's pointer has, the region's number, and a position in the region.
inline constexpr uint32_t kPositionBits = 36;
inline constexpr uint64_t kRegionsMax = uint64_t{1} << 26;
inline constexpr uint64_t kDeviceTag = kRegionsMax << kPositionBits;

constexpr uint64_t address_of(uint64_t region, uint64_t position) {
  return kDeviceTag | region << kPositionBits | position;
}
// At least kRegionsMax if the address has no tag.
constexpr uint64_t region_of(uint64_t address) { return (address ^ kDeviceTag) >> kPositionBits; }
constexpr uint64_t position_of(uint64_t address) { return address % (uint64_t{1} << kPositionBits); }

// Shared variables and parameters have 32-bit addresses, made in the same way. Region 0 is the window onto
// the shared ones.
inline constexpr uint32_t kVariablePositionBits = 24;

constexpr uint32_t variable_address(uint32_t variable, uint32_t position) {
  return (variable + 1) << kVariablePositionBits | position;
}
constexpr uint32_t variable_of(uint32_t address) { return (address >> kVariablePositionBits) - 1; }
constexpr uint32_t variable_position_of(uint32_t address) { return address % (1U << kVariablePositionBits); }
constexpr uint64_t generic_of_shared(uint32_t address) { return address_of(0, address); }

}  // namespace agentgpu::emulator

// What all the blocks on a device have in common.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <string_view>

#include "tests/emulator/checks/store_buffer.hpp"
#include "tests/emulator/machine/memory.hpp"
#include "tests/emulator/machine/program.hpp"

namespace agentgpu::emulator {

// How much is left to chance. Each includes the one before, and a GPU may do any of it.
enum class Schedule : uint8_t {
  kInStep,          // Nothing: a warp runs to its next barrier, and its lanes stay together where they can.
  kRandomWarps,     // Warps take short turns, and the lanes of a store or an atomic go in any order.
  kRandomBranches,  // So do the sides of a branch, which may not meet again before a barrier.
  kRandomLanes      // Lanes also part without a branch.
};
inline constexpr uint32_t kSchedules = 4;

// Is told of all that runs.
class Tracer {
 public:
  virtual ~Tracer() = default;
  // `lanes` are those whose guard holds.
  virtual void on_instruction(const Program& program, uint32_t pc, uint32_t warp, Lanes lanes) = 0;
  // For each address of that instruction.
  virtual void on_access(Region::Kind kind, uint64_t address) = 0;
  // When all warps have arrived.
  virtual void on_barrier() = 0;
};

struct Machine {
  // Not the standard's distributions, so that a seed means the same with every library.
  uint32_t random_below(uint64_t bound) { return static_cast<uint32_t>((random() >> 32) * bound >> 32); }

  AddressSpace memory;
  StoreBuffer host_stores;
  std::mt19937_64 random{1};
  Time time = 1;
  uint64_t instructions = 0;  // A warp's count once.
  uint16_t blocks_made = 0;
  std::array<uint64_t, 16> events{};  // Counts of `pmevent`.
  Tracer* tracer = nullptr;
  // The functions that the driver gives to kernels.
  std::function<uint64_t(std::string_view name, std::span<const uint64_t> arguments)> call;
};

}  // namespace agentgpu::emulator

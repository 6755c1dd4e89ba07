// A statement in the form in which the machine runs it.
#pragma once

#include <array>
#include <cstdint>

#include "tests/emulator/machine/registers.hpp"
#include "tests/emulator/memory_order.hpp"

namespace agentgpu::emulator {

enum class Op : uint8_t {
  kCompute,
  kLoad,
  kStore,
  kAtomic,
  kPrefetch,
  kFence,
  kShuffleUp,
  kShuffleDown,
  kShuffleButterfly,
  kShuffleIndex,
  kMatch,
  kWarpBarrier,
  kBarrier,           // All threads must be at this very one.
  kUnalignedBarrier,  // They may be at different ones.
  kCountingBarrier,
  kActiveMask,
  kReadTimer,
  kEvent,
  kCall,
  kTrap,
  kBranch,
  kUniformBranch,
  kExit,
  kJump  // Not in the PTX: see layout.hpp.
};

enum class Space : uint8_t { kGeneric, kGlobal, kShared, kParameter };

struct Instruction;
using Compute = void (*)(Registers&, const Instruction&, Lanes);
// What an atomic makes of the old value and its operands.
using Combine = uint64_t (*)(uint64_t, uint64_t, uint64_t);

struct Instruction {
  Op op = Op::kJump;
  bool is_guard_negated = false;
  Register guard = kNoRegister;
  // In the statement's order. An address is the first input, and a constant has a register too.
  std::array<Register, 4> outputs{kNoRegister, kNoRegister, kNoRegister, kNoRegister};
  std::array<Register, 5> inputs{kNoRegister, kNoRegister, kNoRegister, kNoRegister, kNoRegister};
  Compute compute = nullptr;
  uint32_t target = 0;
  uint32_t statement = 0;

  // For memory.
  Space space = Space::kGeneric;
  Order order = Order::kWeak;
  Scope scope = Scope::kThread;
  uint8_t element_bytes = 0;
  uint8_t elements = 1;
  bool is_signed = false;
  uint16_t used_bytes = 0;
  int64_t offset = 0;
  Combine combine = nullptr;

  [[nodiscard]] uint32_t bytes() const { return uint32_t{element_bytes} * elements; }
  [[nodiscard]] bool is_branch() const {
    return op == Op::kBranch || op == Op::kUniformBranch || op == Op::kJump;
  }
};

}  // namespace agentgpu::emulator

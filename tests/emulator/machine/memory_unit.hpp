// A block's loads, stores, atomics and fences, and the variables that only it can reach.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "tests/emulator/machine/warp.hpp"

namespace agentgpu::emulator {

using Arguments = std::vector<std::vector<std::byte>>;

class MemoryUnit {
 public:
  MemoryUnit(Machine& machine, const Program& program);

  void start(const Arguments& arguments, uint32_t shared_bytes, Schedule schedule);

  // For these lanes, and the instruction at `pc`.
  void load(Warp& warp, uint32_t pc, Lanes lanes);
  void store(Warp& warp, uint32_t pc, Lanes lanes);
  void atomic(Warp& warp, uint32_t pc, Lanes lanes);
  void prefetch(Warp& warp, uint32_t pc, Lanes lanes);
  void fence(Warp& warp, uint32_t pc, Lanes lanes);

 private:
  struct Target {
    std::byte* data;
    bool is_host;
  };
  struct Place {
    Region* region;  // Or null.
    uint64_t position;
  };

  Place locate(Space space, uint64_t address);
  Target reach(const Warp& warp, uint32_t pc, Lanes lanes, uint64_t base);
  uint64_t load_element(const Instruction& instruction, Target target, uint32_t element);
  void store_to_host(const Instruction& instruction, std::byte* word, uint64_t value, const Actor& by);
  void release(const Warp& warp, const Instruction& instruction, Lanes lanes);
  template <typename Action>
  void each_lane_in_any_order(Lanes lanes, Action action);

  Machine& machine_;
  const Program& program_;
  std::vector<Region> shared_;
  std::vector<Region> parameters_;
  Schedule schedule_ = Schedule::kInStep;
};

}  // namespace agentgpu::emulator

// Runs launches, one at a time. All of a launch's blocks are resident, and take turns in random order.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "tests/emulator/machine/block.hpp"

namespace agentgpu::emulator {

class Grid {
 public:
  static constexpr uint32_t kBlocksMax = 1024;

  explicit Grid(Machine& machine) : machine_(machine) {}

  // Throws Fault if the launch does not fit its kernel.
  void start(const Launch& launch, Schedule schedule);

  // For about so many instructions of warps, or until the kernel ends. Where it pauses changes nothing that
  // is left to chance. Throws Fault.
  void run(uint64_t instructions);

  [[nodiscard]] bool is_running() const { return !running_.empty(); }

 private:
  Machine& machine_;
  std::map<std::pair<const Program*, uint32_t>, std::deque<Block>>
      blocks_;  // Their registers are slow to make.
  std::vector<Block*> running_;
};

}  // namespace agentgpu::emulator

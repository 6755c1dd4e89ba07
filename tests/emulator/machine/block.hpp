// Runs a thread block, one turn of one warp at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "tests/emulator/machine/memory_unit.hpp"

namespace agentgpu::emulator {

struct Launch {
  Program* program = nullptr;
  uint32_t blocks = 1;
  uint32_t threads = 1;
  Arguments arguments = {};
  uint32_t shared_bytes = 0;  // Of its dynamic shared memory.
  uint64_t workspace = 0;     // Of a cooperative launch: the address of its barrier's words.
};

// It can serve one launch after another, if they have the same program and threads.
class Block {
 public:
  Block(Machine& machine, Program& program, uint32_t threads);

  void start(const Launch& launch, uint32_t number, Schedule schedule);

  // Returns false once all threads have left. Throws Fault, with the place.
  bool run_turn();

 private:
  void set_special(Warp& warp, Special special, uint64_t value, uint64_t per_lane = 0);
  void run(Warp& warp, Turn turn);
  // Returns whether the group goes on together.
  bool execute(Warp& warp, Group& group);
  bool branch(Warp& warp, Group& group, const Instruction& instruction, Lanes taken);
  void call(Warp& warp, uint32_t pc, Lanes lanes);

  Machine& machine_;
  Program& program_;
  MemoryUnit memory_;
  std::vector<Warp> warps_;
  std::vector<Warp*> runnable_;
  uint32_t number_ = 0;
  Schedule schedule_ = Schedule::kInStep;
};

}  // namespace agentgpu::emulator

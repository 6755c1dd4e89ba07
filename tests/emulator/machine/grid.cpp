#include "tests/emulator/machine/grid.hpp"

#include "tests/emulator/fault.hpp"

namespace agentgpu::emulator {

void Grid::start(const Launch& launch, Schedule schedule) {
  const Entry& entry = launch.program->entry;
  if (launch.blocks < 1 || launch.blocks > kBlocksMax || launch.threads < 1 ||
      launch.threads > entry.threads_max) {
    throw Fault("a launch of {} blocks of {} threads; {} takes 1 to {} of 1 to {}", launch.blocks,
                launch.threads, entry.name, kBlocksMax, entry.threads_max);
  }
  std::deque<Block>& blocks = blocks_[{launch.program, launch.threads}];
  while (blocks.size() < launch.blocks) blocks.emplace_back(machine_, *launch.program, launch.threads);
  ++machine_.time;
  running_.clear();
  for (uint32_t number = 0; number < launch.blocks; ++number) {
    blocks[number].start(launch, number, schedule);
    running_.push_back(&blocks[number]);
  }
}

void Grid::run(uint64_t instructions) {
  for (const uint64_t start = machine_.instructions;
       is_running() && machine_.instructions - start < instructions;) {
    if (running_.size() > 1) std::swap(running_[machine_.random_below(running_.size())], running_.back());
    if (!running_.back()->run_turn()) running_.pop_back();
    machine_.host_stores.advance(machine_.instructions);
  }
  if (!is_running()) machine_.host_stores.drain();
}

}  // namespace agentgpu::emulator

#include "tests/emulator/machine/layout.hpp"

#include <algorithm>
#include <cstdint>

#include "tests/emulator/fault.hpp"

namespace agentgpu::emulator {
namespace {

constexpr uint32_t kNone = UINT32_MAX;

struct BasicBlock {
  uint32_t first = 0;
  uint32_t end = 0;
  uint32_t taken = kNone;  // The blocks that may come next.
  uint32_t next = kNone;
};

std::vector<BasicBlock> find_blocks(std::span<const Instruction> code) {
  const auto size = static_cast<uint32_t>(code.size());
  std::vector<bool> starts_block(size + 1);
  starts_block[0] = true;
  for (uint32_t pc = 0; pc < size; ++pc) {
    if (code[pc].is_branch()) starts_block[code[pc].target] = true;
    if (code[pc].is_branch() || code[pc].op == Op::kExit) starts_block[pc + 1] = true;
  }
  std::vector<BasicBlock> blocks;
  std::vector<uint32_t> block_at(size + 1, kNone);
  for (uint32_t pc = 0; pc < size; ++pc) {
    if (starts_block[pc]) blocks.push_back({pc});
    blocks.back().end = pc + 1;
    block_at[pc] = static_cast<uint32_t>(blocks.size() - 1);
  }
  const auto block_for = [&](uint32_t pc) {
    if (pc == size) throw Fault("the kernel can run past its last instruction");
    return block_at[pc];
  };
  if (blocks.empty()) block_for(0);
  for (BasicBlock& block : blocks) {
    const Instruction& last = code[block.end - 1];
    if (last.is_branch()) block.taken = block_for(last.target);
    if (last.guard != kNoRegister || (!last.is_branch() && last.op != Op::kExit))
      block.next = block_for(block.end);
  }
  return blocks;
}

// Bourdoncle's weak topological order: the strongly connected components in order, and within each, its head
// and then the same order of the rest.
class BlockOrder {
 public:
  explicit BlockOrder(std::vector<BasicBlock>& blocks) : blocks_(blocks), visits_(blocks.size(), kUnvisited) {
    append_from({0});
  }

  [[nodiscard]] const std::vector<uint32_t>& get() const { return order_; }

 private:
  using Component = std::vector<uint32_t>;  // Its head is first.
  static constexpr uint32_t kUnvisited = 0;
  static constexpr uint32_t kPlaced = UINT32_MAX;

  void append_from(std::initializer_list<uint32_t> roots) {
    std::vector<Component> components;
    for (const uint32_t root : roots) visit(root, components);
    for (auto component = components.rbegin(); component != components.rend(); ++component)
      append(*component);
  }

  void append(const Component& component) {
    const uint32_t head = component.front();
    order_.push_back(head);
    if (component.size() == 1) return;

    // An empty block, where lanes wait for the others before they go round again.
    const auto latch = static_cast<uint32_t>(blocks_.size());
    blocks_.push_back({.next = head});
    visits_.push_back(kPlaced);
    for (const uint32_t member : component) {
      if (member != head) visits_[member] = kUnvisited;
      if (blocks_[member].taken == head) blocks_[member].taken = latch;
      if (blocks_[member].next == head) blocks_[member].next = latch;
    }
    append_from({blocks_[head].taken, blocks_[head].next});
    order_.push_back(latch);
  }

  // Tarjan's search, which finds the last component first. Returns the earliest open visit that it can reach.
  uint32_t visit(uint32_t block, std::vector<Component>& components) {
    if (block == kNone) return kPlaced;
    if (visits_[block] != kUnvisited) return visits_[block];
    const uint32_t own = visits_[block] = ++visit_count_;
    const auto depth = std::ssize(open_);
    open_.push_back(block);
    const uint32_t by_branch = visit(blocks_[block].taken, components);
    const uint32_t earliest = std::min(by_branch, visit(blocks_[block].next, components));
    if (earliest < own) return earliest;
    for (const uint32_t member : components.emplace_back(open_.begin() + depth, open_.end()))
      visits_[member] = kPlaced;
    open_.resize(depth);
    return kPlaced;
  }

  std::vector<BasicBlock>& blocks_;
  std::vector<uint32_t> visits_;
  uint32_t visit_count_ = 0;
  std::vector<uint32_t> open_;
  std::vector<uint32_t> order_;
};

template <typename Visit>
void each_input(Instruction& instruction, Visit visit) {
  if (instruction.guard != kNoRegister) visit(instruction.guard);
  for (Register& r : instruction.inputs)
    if (r != kNoRegister) visit(r);
}

template <typename Visit>
void each_output(Instruction& instruction, Visit visit) {
  for (Register& r : instruction.outputs)
    if (r != kNoRegister) visit(r);
}

// For each register, the only block that uses it, if that writes it before it reads it. Otherwise kNone.
std::vector<uint32_t> find_homes(Program& program, std::span<const BasicBlock> blocks) {
  std::vector<uint32_t> homes(program.registers, kNone);
  std::vector<bool> is_seen(program.registers);
  for (uint32_t number = 0; number < blocks.size(); ++number) {
    const auto note = [&](Register r, bool is_written) {
      if (homes[r] != number) homes[r] = is_written && !is_seen[r] ? number : kNone;
      is_seen[r] = true;
    };
    for (uint32_t pc = blocks[number].first; pc < blocks[number].end; ++pc) {
      Instruction& instruction = program.code[pc];
      each_input(instruction, [&](Register r) { note(r, false); });
      each_output(instruction, [&](Register r) { note(r, instruction.guard == kNoRegister); });
    }
  }
  return homes;
}

}  // namespace

std::vector<Instruction> lay_out(std::span<const Instruction> code) {
  std::vector<BasicBlock> blocks = find_blocks(code);
  const std::vector<uint32_t> order = BlockOrder(blocks).get();
  std::vector<Instruction> laid_out;
  std::vector<uint32_t> addresses(blocks.size());
  for (size_t i = 0; i < order.size(); ++i) {
    const BasicBlock& block = blocks[order[i]];
    addresses[order[i]] = static_cast<uint32_t>(laid_out.size());
    laid_out.insert(laid_out.end(), code.begin() + block.first, code.begin() + block.end);
    if (block.taken != kNone) laid_out.back().target = block.taken;
    const bool falls_through = i + 1 < order.size() && order[i + 1] == block.next;
    if (block.next != kNone && !falls_through)
      laid_out.push_back({.op = Op::kJump, .target = block.next, .statement = laid_out.back().statement});
  }
  for (Instruction& instruction : laid_out) {
    if (instruction.is_branch()) instruction.target = addresses[instruction.target];
  }
  return laid_out;
}

void share_registers(Program& program) {
  const std::vector<BasicBlock> blocks = find_blocks(program.code);
  const std::vector<uint32_t> homes = find_homes(program, blocks);
  std::vector<Register> renamed(homes.size());
  std::vector<uint32_t> locals(blocks.size());
  for (size_t r = 0; r < homes.size(); ++r) {
    if (homes[r] != kNone) renamed[r] = locals[homes[r]]++;
  }
  program.registers = std::ranges::max(locals);
  for (size_t r = 0; r < homes.size(); ++r) {
    if (homes[r] == kNone) renamed[r] = program.registers++;
  }

  const auto rename = [&](Register& r) { r = renamed[r]; };
  for (Instruction& instruction : program.code) {
    each_input(instruction, rename);
    each_output(instruction, rename);
  }
  for (auto& constant : program.constants) rename(constant.second);
  for (auto& special : program.specials) rename(special.second);
}

}  // namespace agentgpu::emulator

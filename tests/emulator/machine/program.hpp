// A kernel, ready to run.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tests/emulator/machine/instruction.hpp"
#include "tests/emulator/parser/module.hpp"

namespace agentgpu::emulator {

// The registers that a launch fills. Launches have one dimension, so the others are constants.
enum class Special : uint8_t { kThread, kLane, kThreads, kBlock, kBlocks, kWorkspaceHigh, kWorkspaceLow };

struct Program {
  // The module must outlast it. Throws Fault, with its name, at an instruction that the machine does not
  // know.
  Program(const Module& source, const Entry& kernel);

  [[nodiscard]] const Statement& statement_at(uint32_t pc) const {
    return entry.statements[code[pc].statement];
  }
  [[nodiscard]] std::string describe(uint32_t pc) const { return module.describe(statement_at(pc)); }

  const Module& module;
  const Entry& entry;
  std::vector<Instruction> code;
  uint32_t registers = 0;
  std::map<uint64_t, Register> constants;
  std::map<Special, Register> specials;
  std::vector<uint8_t> has_run;  // By statement.
};

}  // namespace agentgpu::emulator

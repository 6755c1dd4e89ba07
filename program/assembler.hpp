// Joins blocks into a routine, and fills in the jump targets, the guards' random() salts, the vars' places
// and the constants.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "program/block.hpp"
#include "program/program.hpp"

namespace agentgpu::program {

struct RuleCode {
  Block guard;   // Empty if it always matches.
  Block action;  // Ends in kGoto or kStay.

  bool guard_is_steady = true;
  VarSet guard_reads;
};

// What follows a block that cannot fall through is dropped.
class Assembler {
 public:
  void add(const Block& block);

  // The rules of one routine, in the order that they are tried. `kind` starts their guards' places.
  // A null one is left out, but counts in the places of the others.
  void add_rules(std::span<const RuleCode* const> rules, std::string_view kind);

  [[nodiscard]] bool empty() const { return steps_.empty(); }

  // Ends with `last`, if that can be reached. Gives nothing past `limits::kRoutineWords`.
  std::optional<Routine> finish(const Step& last, std::span<const Var> vars);

 private:
  Block steps_;
  bool falls_through_ = true;
};

}  // namespace agentgpu::program

// Emits instructions for expression trees. A block is straight-line code that is emitted once and can then be
// put into any number of routines. Every instruction costs the engine about the same, so the aim is to emit
// few.
#pragma once

#include <cstdint>
#include <vector>

#include "device/rules/bytecode.hpp"
#include "program/expression.hpp"

namespace agentgpu::program {

// An instruction whose routine is not laid out yet.
struct Step {
  bytecode::Op op;
  bytecode::Operand out{};
  Value a{};
  Value b{};
};

using Block = std::vector<Step>;

struct Assignment {
  Value target;
  Expression expression;
};

// For a var or a word of the frame.
bytecode::Operand place_of(Value value);

// These throw `Error` for an expression that no routine could hold.

// Goes on if the expression holds. Where its kRequire steps jump to is left open.
void emit_guard(Block& block, Expression expression);

void emit_assignment(Block& block, Assignment assignment);

// To distinct vars, as if all right sides were read before any var is written.
void emit_parallel(Block& block, std::vector<Assignment> assignments);

}  // namespace agentgpu::program

// Parses an expression's text into a tree.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "program/expression.hpp"
#include "program/program.hpp"
#include "program/source.hpp"

namespace agentgpu::program {

// What an expression can see.
struct Scope {
  // The built-in values that are known to be 0 there.
  enum class Zeros : uint8_t { kNone, kPending, kAll };

  std::span<const Var> vars;
  const Event* event = nullptr;  // In a rule with `on`.
  std::string place;             // Salts random(). Empty in a guard, whose place is not known yet.
  Zeros zeros = Zeros::kNone;
};

// Throws `Error`.
Expression parse(const source::Text& text, const Scope& scope);

bool is_identifier(std::string_view name);
bool is_builtin_name(std::string_view name);

}  // namespace agentgpu::program

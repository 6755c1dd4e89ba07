// Reads a program's TOML. It checks keys, types, declarations and their limits, and leaves expressions and
// the names that rules refer to as text.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "program/program.hpp"

namespace agentgpu::program::source {

struct Text {
  std::string text;
  uint32_t line = 0;
};

struct Binding {
  Text name;
  Text expression;
};

struct Rule {
  uint32_t line = 0;
  std::optional<Text> on;
  std::optional<Text> when;
  std::vector<Binding> set;
  std::optional<Text> target;
};

struct State {
  Text name;
  bool is_final = false;
  std::string effect;
  std::string queue;
  std::optional<Text> count;
  std::optional<Text> timeout;
  bool times_delivery = false;
  std::vector<Binding> args;  // Or the report.
  std::vector<Rule> rules;
};

struct Need {
  Text amount;
  Text size;
  Text used;
};

struct File {
  std::string name;
  Text start;
  std::optional<Text> deadline;
  device::Role role = device::Role::kNone;
  uint32_t role_line = 0;
  std::vector<Need> needs;
  std::vector<Var> vars;  // Those of its role come first.
  std::vector<Event> events;
  std::vector<State> states;  // Ends with `faulted`.
  std::vector<Rule> rules;
};

// Throws `Error`.
File read(std::string_view text);

}  // namespace agentgpu::program::source

// A compiled program. It is plain data, and doesn't depend on the layout of its text.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "device/rules/sharing.hpp"

namespace agentgpu::program {

// See device/rules/bytecode.hpp.
struct Routine {
  std::vector<int64_t> words;  // Instructions, then constants.
  uint32_t instruction_count = 0;

  bool operator==(const Routine&) const = default;
};

// An index into `Program::routines`.
using RoutineId = uint32_t;
inline constexpr RoutineId kNoRules = UINT32_MAX;

inline constexpr std::string_view kFaulted = "faulted";

struct Var {
  std::string name;
  int64_t first_value = 0;
  bool is_setting = false;  // No rule sets it.
  uint8_t word = 0;         // Its number among the settings, or among the other vars.
  bool is_kept = false;     // Built in, and only the scheduler sets it.

  bool operator==(const Var&) const = default;
};

struct Event {
  std::string name;
  std::vector<std::string> fields;

  bool operator==(const Event&) const = default;
};

struct State {
  std::string name;
  std::string effect;  // Empty without a call.
  std::string queue;
  std::vector<std::string> args;  // Of its call, its result or its report.
  uint32_t copies_max = 0;        // The most that its call can be issued with.
  bool is_final = false;
  bool has_timeout = false;
  bool times_delivery = false;  // timeout_from = "delivery"
  RoutineId enter = 0;
  RoutineId stay = 0;
  std::vector<RoutineId> on;  // By event number; `kNoRules` where there are none.

  [[nodiscard]] bool has_report() const { return !is_final && effect.empty() && !args.empty(); }

  bool operator==(const State&) const = default;
};

// Vars, events, states, fields and args are in the order of their declaration.
struct Program {
  std::string name;
  std::vector<Var> vars;
  std::vector<Event> events;      // The declared ones. Their numbers follow the built-in events'.
  std::vector<State> states;      // The last one is `faulted`.
  std::vector<Routine> routines;  // No two are equal.
  RoutineId open = 0;
  bool has_deadline = false;
  device::Role role = device::Role::kNone;
  std::vector<device::NeedEntry> needs;

  bool operator==(const Program&) const = default;
};

size_t setting_count(const Program& program);

// Numbers count the built-in events, which come first.
std::string_view event_name(const Program& program, size_t number);

// A mistake in a program's text. what() is "FILE:LINE: cause", free of control characters.
class Error : public std::runtime_error {
 public:
  Error(std::string_view file, uint32_t line, std::string_view cause);

  [[nodiscard]] const std::string& file() const { return file_; }
  [[nodiscard]] uint32_t line() const { return line_; }
  [[nodiscard]] const std::string& cause() const { return cause_; }

 private:
  std::string file_;
  uint32_t line_;
  std::string cause_;
};

}  // namespace agentgpu::program

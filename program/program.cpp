#include "program/program.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "device/rules/bytecode.hpp"
#include "program/suggest.hpp"

namespace agentgpu::program {

size_t setting_count(const Program& program) { return std::ranges::count_if(program.vars, &Var::is_setting); }

std::string_view event_name(const Program& program, size_t number) {
  if (number == bytecode::kTimeoutEvent) return "timeout";
  if (number == bytecode::kDeadlineEvent) return program.role == device::Role::kNone ? "deadline" : "wake";
  return program.events.at(number - bytecode::kBuiltinEvents).name;
}

Error::Error(std::string_view file, uint32_t line, std::string_view cause)
    : std::runtime_error(fmt::format("{}:{}: {}", escape(file), line, escape(cause))),
      file_(file),
      line_(line),
      cause_(escape(cause)) {}

}  // namespace agentgpu::program

// How a filter names programs.
#pragma once

#include <string_view>

namespace agentgpu::ctl {

// NAME also covers NAME@anything, which is how the Python package loads its own copy of a preset.
inline bool covers(std::string_view name, std::string_view program) {
  return program.starts_with(name) && (program.size() == name.size() || program[name.size()] == '@');
}

}  // namespace agentgpu::ctl

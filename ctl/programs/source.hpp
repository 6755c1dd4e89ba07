// Where a command's program comes from.
#pragma once

#include <string>

namespace agentgpu::ctl {

// The text of `file` or, if there is no such file, of the preset with that name.
std::string read_program(const std::string& file);

}  // namespace agentgpu::ctl

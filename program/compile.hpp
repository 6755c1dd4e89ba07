// Compiles a program's text to verified bytecode.
#pragma once

#include <string_view>

#include "program/program.hpp"

namespace agentgpu::program {

// Throws `Error` for the first mistake that it finds. `file` only names the text in that error.
Program compile(std::string_view text, std::string_view file);

}  // namespace agentgpu::program

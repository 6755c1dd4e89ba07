// The built-in vars of amounts and claims.
#pragma once

#include <vector>

#include "program/program.hpp"

namespace agentgpu::program {

// In the order of their words. They come before the program's own.
std::vector<Var> built_in_vars(device::Role role);

}  // namespace agentgpu::program

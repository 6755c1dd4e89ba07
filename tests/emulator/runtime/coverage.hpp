#pragma once

#include <filesystem>

#include "tests/emulator/machine/program.hpp"

namespace agentgpu::emulator {

// Writes which of its statements and source lines have run, as JSON for scripts/kernel_coverage.py.
void write_coverage(const Program& program, const std::filesystem::path& file);

}  // namespace agentgpu::emulator

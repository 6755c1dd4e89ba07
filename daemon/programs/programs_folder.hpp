// Reads the folder of programs that every namespace gets.
#pragma once

#include <string>
#include <vector>

#include "program/program.hpp"

namespace agentgpu::daemon {

struct ProgramFile {
  std::string path;
  std::string text;
  program::Program program;
};

// Its *.toml files, compiled, in order of their names; none if `folder` is empty. Throws at the first
// mistake.
std::vector<ProgramFile> read_programs(const std::string& folder);

}  // namespace agentgpu::daemon

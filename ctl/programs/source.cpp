#include "ctl/programs/source.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <stdexcept>

#include "ctl/output/text.hpp"
#include "program/presets.hpp"
#include "shm/limits.hpp"

namespace agentgpu::ctl {

std::string read_program(const std::string& file) {
  std::error_code ignored;  // Reading says what is wrong.
  const auto type = std::filesystem::status(file, ignored).type();
  const bool is_missing = type == std::filesystem::file_type::not_found;
  // The working folder may be one that this user can't search, as after sudo.
  if (is_missing || type == std::filesystem::file_type::directory ||
      type == std::filesystem::file_type::none) {
    if (const auto text = program::preset(file)) return std::string(*text);
  }
  if (is_missing) {
    throw std::runtime_error(fmt::format("{}: no such file or preset (the presets: {})", file,
                                         fmt::join(program::preset_names(), ", ")));
  }
  return read_file(file, limits::kProgramBytes);
}

}  // namespace agentgpu::ctl

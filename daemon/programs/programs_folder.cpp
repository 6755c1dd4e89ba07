#include "daemon/programs/programs_folder.hpp"

#include <fmt/core.h>
#include <strings.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

#include "daemon/log.hpp"
#include "daemon/socket/users.hpp"
#include "program/compile.hpp"
#include "program/suggest.hpp"
#include "shm/limits.hpp"

namespace agentgpu::daemon {
namespace {

namespace fs = std::filesystem;

// What any namespace has room for by default.
constexpr size_t kFolderFilesMax = limits::kVersions / Users::kGuestParts;
constexpr size_t kFolderBytesMax = limits::kTextBytes / Users::kGuestParts;

// Editors and package managers leave copies that are hidden or have a further suffix.
bool is_program_file(const fs::path& path) {
  return !path.filename().native().starts_with('.') && ::strcasecmp(path.extension().c_str(), ".toml") == 0;
}

std::vector<fs::path> program_files(const std::string& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  if (error) throw std::system_error(error, "cannot read the programs folder " + folder);
  std::vector<fs::path> paths;
  for (const fs::directory_entry& entry : entries) {
    if (is_program_file(entry.path())) {
      paths.push_back(entry.path());
    } else {
      log(Level::kDebug, "passing over " + entry.path().native());
    }
    if (paths.size() > kFolderFilesMax)
      throw std::runtime_error(
          fmt::format("{}: more than the limit of {} programs", folder, kFolderFilesMax));
  }
  std::ranges::sort(paths);
  return paths;
}

std::string text_at(const std::string& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (error) throw std::system_error(error, path);
  if (!fs::is_regular_file(status)) throw std::runtime_error(path + ": not a regular file");

  std::string text(limits::kProgramBytes + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  const auto bytes = static_cast<size_t>(file.read(text.data(), std::ssize(text)).gcount());
  if (bytes > limits::kProgramBytes)
    throw std::runtime_error(
        fmt::format("{}: larger than the limit of {} bytes", path, limits::kProgramBytes));
  if (!file.eof()) throw std::system_error(errno, std::generic_category(), path);
  return text.substr(0, bytes);
}

}  // namespace

std::vector<ProgramFile> read_programs(const std::string& folder) {
  if (folder.empty()) return {};
  std::vector<ProgramFile> files;
  std::map<std::string, std::string> path_by_name;
  size_t bytes = 0;
  for (const std::string path : program_files(folder)) {
    std::string text = text_at(path);
    bytes += text.size();
    if (bytes > kFolderBytesMax)
      throw std::runtime_error(fmt::format("{}: more than the limit of {} bytes", folder, kFolderBytesMax));
    program::Program program = program::compile(text, path);
    if (const auto [first, is_new] = path_by_name.try_emplace(program.name, path); !is_new) {
      throw std::runtime_error(fmt::format("{}: the program {} is also in {}; remove or rename one", path,
                                           program::quote(program.name), first->second));
    }
    files.push_back({path, std::move(text), std::move(program)});
  }
  return files;
}

}  // namespace agentgpu::daemon

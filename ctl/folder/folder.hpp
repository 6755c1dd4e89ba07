// A state folder as a command finds it: whose it is, and which daemon has it.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shm/descriptor.hpp"

namespace agentgpu::ctl {

// Where a private daemon listens, in its folder.
inline constexpr const char* kPrivateSocket = "agentgpu.sock";

class Folder {
 public:
  // Throws unless it holds some part of a state folder. It changes nothing.
  explicit Folder(std::string path);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string file(std::string_view name) const;
  // The folder that holds its journal. Throws if there is none, or if it is an unfinished copy.
  [[nodiscard]] std::string journal() const;
  // The user whose daemon wrote it, who may not be the one that made the folder.
  [[nodiscard]] uid_t owner() const;

  // The socket of the daemon that has it, good until the next call. Throws if that is of another release.
  std::optional<std::string> find_daemon();
  // Where a private daemon would listen; likewise.
  std::string private_socket();

 private:
  std::string short_enough_path(const std::filesystem::path& socket);
  [[nodiscard]] bool is_served_at(const std::string& socket) const;

  std::string path_;
  shm::Descriptor socket_folder_;
};

// The sizes and times of a database's file and log. If two are equal, nobody wrote in between.
using Stamp = std::vector<std::pair<uintmax_t, std::filesystem::file_time_type>>;
Stamp stamp_of(const std::string& database);

}  // namespace agentgpu::ctl

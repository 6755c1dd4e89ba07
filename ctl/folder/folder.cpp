#include "ctl/folder/folder.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>

#include "agentgpu/agentgpu.hpp"
#include "client/connection.hpp"
#include "ctl/monitor/status_page.hpp"
#include "daemon/socket/socket_link.hpp"
#include "journal/copy.hpp"
#include "journal/format.hpp"
#include "shm/atomics.hpp"
#include "store/layout.hpp"
#include "store/old_payloads.hpp"
#include "store/schema.hpp"

namespace agentgpu::ctl {
namespace {

namespace fs = std::filesystem;

// A daemon that takes longer to answer may be stuck.
constexpr int64_t kPromptNs = 1'000'000'000;

std::vector<std::string> names_in(const std::string& folder) {
  return journal::open_folder(folder, journal::Use::kRead)->list();
}

std::optional<fs::path> a_journal_file(const std::string& folder) {
  const std::string inner = store::journal_folder(folder);
  for (const std::string& name : names_in(inner)) {
    if (journal::generation_of(name)) return fs::path(inner) / name;
  }
  return std::nullopt;
}

// Compares the path on the daemon's status page, which is less certain than asking the daemon.
bool says_it_has(const std::string& socket, const std::string& folder) try {
  return fs::equivalent(text_of(map_status_page(socket)->state_dir), folder);
} catch (const std::runtime_error&) {
  return false;
}

}  // namespace

Folder::Folder(std::string path) : path_(std::move(path)) {
  const auto is_state = [](const std::string& name) {
    return name == store::kFileName || name == store::kOldFileName ||
           name.starts_with(journal::kUnfinishedCopy);
  };
  if (std::ranges::none_of(names_in(path_), is_state) && !a_journal_file(path_))
    throw std::runtime_error(fmt::format("{} is not a state folder: it holds no journal", path_));
}

std::string Folder::file(std::string_view name) const { return fs::path(path_) / name; }

std::string Folder::journal() const {
  journal::refuse_unfinished_copy(*journal::open_folder(path_, journal::Use::kRead));
  if (a_journal_file(path_)) return store::journal_folder(path_);
  throw std::runtime_error(
      fmt::format("{0} holds no journal. Restore a backup, or keep the payloads with `agentgpuctl journal "
                  "salvage {0} NEW_DIR`",
                  path_));
}

uid_t Folder::owner() const {
  // The store comes first, since a compaction may remove a journal's file at any time.
  struct stat status {};
  if (::lstat(file(store::kFileName).c_str(), &status) == 0) return status.st_uid;
  const fs::path written = a_journal_file(path_).value_or(file("."));
  shm::checked(::lstat(written.c_str(), &status), "cannot find " + written.native());
  return status.st_uid;
}

std::optional<std::string> Folder::find_daemon() {
  for (const char* const name : {kPrivateSocket, daemon::SocketLink::kName}) {
    // The status page is beside the socket itself.
    std::error_code error;
    const fs::path socket = fs::canonical(file(name), error);
    if (error || !fs::is_socket(socket, error)) continue;
    try {
      if (std::string usable = short_enough_path(socket); is_served_at(usable)) return usable;
    } catch (const Error& refusal) {
      if (refusal.code() != AGENTGPU_ERROR_VERSION && refusal.code() != AGENTGPU_ERROR_INVALID) throw;
      if (fs::is_symlink(file(name))) continue;  // It may be stale.
      throw std::runtime_error(
          fmt::format("a program with another release of agentgpu is running in {}; stop it first", path_));
    }
  }
  return std::nullopt;
}

std::string Folder::private_socket() { return short_enough_path(fs::absolute(file(kPrivateSocket))); }

std::string Folder::short_enough_path(const fs::path& socket) {
  if (socket.native().size() < sizeof(sockaddr_un::sun_path)) return socket;
  const fs::path folder = socket.parent_path();
  socket_folder_ = shm::Descriptor(shm::checked(::open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC),
                                                "cannot open " + folder.native()));
  return fmt::format("/proc/self/fd/{}/{}", socket_folder_.get(), socket.filename().native());
}

bool Folder::is_served_at(const std::string& socket) const try {
  client::Connection connection(socket);
  connection.send(shm::MessageKind::kStore, shm::as_body(shm::StoreBody{}));
  // `status` and its like work while a daemon is stuck.
  if (!client::await_readable(connection.fd(), shm::monotonic_ns() + kPromptNs) && says_it_has(socket, path_))
    return true;
  const auto served = shm::body_of<shm::StoreInfo>(connection.receive(shm::MessageKind::kDone).body);
  struct stat own {};
  shm::checked(::stat(path_.c_str(), &own), "cannot find " + path_);
  return served.folder_device == own.st_dev && served.folder_inode == own.st_ino;
} catch (const Error& error) {
  if (error.code() == AGENTGPU_ERROR_NO_DAEMON) return false;
  if (error.code() == AGENTGPU_ERROR_FULL) return says_it_has(socket, path_);
  throw;
}

Stamp stamp_of(const std::string& database) {
  Stamp stamp;
  std::error_code absent;
  for (const std::string& path : {database, database + "-wal"})
    stamp.emplace_back(fs::file_size(path, absent), fs::last_write_time(path, absent));
  return stamp;
}

}  // namespace agentgpu::ctl

#include "ctl/folder/target.hpp"

#include <sys/stat.h>

#include "ctl/folder/folder_daemon.hpp"
#include "ctl/folder/user.hpp"
#include "daemon/socket/socket_link.hpp"

namespace agentgpu::ctl {
namespace {

constexpr int kRetriesMax = 10;

// The daemon's own user may be unable to connect to a socket that root owns, such as one that systemd made.
bool has_root_socket(const Folder& folder) {
  struct stat socket {};
  return ::stat(folder.file(daemon::SocketLink::kName).c_str(), &socket) == 0 && socket.st_uid == 0;
}

}  // namespace

Target::Target(Options options) : options_(std::move(options)) {
  if (!options_.folder) {
    if (options_.user) become(*options_.user, options_);
    return;
  }
  const uid_t owner = folder_.emplace(*options_.folder).owner();
  const uid_t user = options_.user ? uid_of(*options_.user) : ::geteuid() == 0 ? owner : ::geteuid();
  if (user == ::geteuid()) return;
  if (user != owner || has_root_socket(*folder_)) {
    if (const auto socket = folder_->find_daemon()) {
      options_.socket = *socket;
      become(std::to_string(user), options_);
      return;
    }
  }
  become_fully(user);
}

int Target::run(Retry retry, const std::function<int(const Options&)>& command) {
  // A process that has taken on a socket's group must start nothing.
  if (!folder_ || !options_.socket.empty()) return command(options_);
  for (int retries = 0;; ++retries) {
    FolderDaemon folder_daemon(*folder_);
    Options found = options_;
    found.socket = folder_daemon.await_socket();
    try {
      return command(found);
    } catch (const Error& error) {
      const bool has_left = exit_code_of(error) == kNoDaemon && !folder_daemon.is_ours();
      if (retry == Retry::kNever || !has_left || retries == kRetriesMax) throw;
    }
  }
}

}  // namespace agentgpu::ctl

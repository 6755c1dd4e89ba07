#include "daemon/socket/socket_link.hpp"

#include <fmt/core.h>

#include "daemon/log.hpp"

namespace agentgpu::daemon {

namespace fs = std::filesystem;

SocketLink::SocketLink(const std::string& folder, const std::string& socket, bool outlasts_daemon) {
  const fs::path link = fs::path(folder) / kName;
  const fs::path target = fs::absolute(socket);
  std::error_code error;
  if (fs::is_symlink(link, error)) fs::remove(link, error);
  const bool has_known_name = target.filename() == kName || target.filename() == "agentgpu.sock";
  if (has_known_name && fs::equivalent(target.parent_path(), folder, error)) return;

  fs::create_symlink(target, link, error);
  if (error) {
    log(Level::kWarning, fmt::format("cannot create {}: {}; this daemon can't be found by its folder",
                                     link.native(), error.message()));
  } else if (!outlasts_daemon) {
    to_remove_ = link;
  }
}

SocketLink::~SocketLink() {
  std::error_code ignored;
  if (!to_remove_.empty()) fs::remove(to_remove_, ignored);
}

}  // namespace agentgpu::daemon

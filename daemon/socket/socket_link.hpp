// A symlink from a state folder to its daemon's socket, for those who know only the folder.
//
// A link left by a crash may lead to another folder's daemon, so whoever follows it must ask that daemon for
// its folder.
#pragma once

#include <filesystem>
#include <string>

namespace agentgpu::daemon {

class SocketLink {
 public:
  static constexpr const char* kName = "socket";

  // The caller owns the folder. A socket that outlasts the daemon, as a socket unit's does, keeps its link.
  SocketLink(const std::string& folder, const std::string& socket, bool outlasts_daemon);
  SocketLink(const SocketLink&) = delete;
  SocketLink& operator=(const SocketLink&) = delete;
  ~SocketLink();

 private:
  std::filesystem::path to_remove_;
};

}  // namespace agentgpu::daemon

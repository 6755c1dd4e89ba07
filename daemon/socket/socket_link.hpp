// A symlink in a state folder, by which those who know only the folder find its daemon's socket.
//
// One that a crash has left may lead to another folder's daemon, so whoever follows it asks that daemon.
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

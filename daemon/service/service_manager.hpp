// The interface to systemd: socket activation, notifications and the watchdog. It does nothing without
// systemd. It leaves systemd's environment variables set, since the daemon may exec itself.
#pragma once

#include <chrono>
#include <optional>
#include <string>

namespace agentgpu::daemon::service_manager {

struct Socket {
  int fd;  // It stays open for the life of the process.
  std::string path;
};

// Throws unless it was handed nothing, or just one listening Unix stream socket with a path.
std::optional<Socket> inherited_socket();

// How long it may go without "WATCHDOG=1".
std::optional<std::chrono::microseconds> watchdog_timeout();

// Lines of NAME=VALUE, as in sd_notify(3).
void notify(const std::string& assignments);

}  // namespace agentgpu::daemon::service_manager

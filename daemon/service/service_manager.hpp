// What systemd gives its service, and hears from it. Without systemd there is nothing of either.
// All of it lies in the environment, which is left as it is for a process that replaces this one.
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

// For a build that links in every library, since libsystemd comes without an archive.
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>

#include "daemon/log.hpp"
#include "daemon/service/service_manager.hpp"

namespace agentgpu::daemon::service_manager {

std::optional<Socket> inherited_socket() {
  const std::string lack = "this agentgpud was built without libsystemd, so it ";
  const char* const listen_pid = std::getenv("LISTEN_PID");
  if (listen_pid != nullptr && listen_pid == std::to_string(::getpid()))
    throw std::runtime_error(lack + "cannot take a socket unit's socket; install the Debian package");
  if (std::getenv("NOTIFY_SOCKET") != nullptr)
    log(Level::kWarning, lack + "will not report to systemd; use Type=exec, and no WatchdogSec=");
  return std::nullopt;
}

std::optional<std::chrono::microseconds> watchdog_timeout() { return std::nullopt; }

void notify(const std::string& /*assignments*/) {}

}  // namespace agentgpu::daemon::service_manager

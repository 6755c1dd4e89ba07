#include "daemon/service/service_manager.hpp"

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

#include <cstring>

#include "daemon/log.hpp"
#include "shm/descriptor.hpp"

namespace agentgpu::daemon::service_manager {
namespace {

// libsystemd returns errno negated.
int check_systemd(int result, const char* what) {
  if (result < 0) throw std::system_error(-result, std::generic_category(), what);
  return result;
}

std::string path_of(int socket) {
  sockaddr_un address{};
  socklen_t size = sizeof address;
  shm::checked(::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size),
               "cannot name the inherited socket");
  return {address.sun_path, ::strnlen(address.sun_path, sizeof address.sun_path)};
}

}  // namespace

std::optional<Socket> inherited_socket() {
  const int count = check_systemd(::sd_listen_fds(0), "cannot take the sockets in LISTEN_FDS");
  if (count == 0) return std::nullopt;
  const auto refusal = [](const std::string& what) {
    return std::runtime_error(fmt::format(
        "the service manager passed {}; the socket unit needs one ListenStream=/PATH, and Accept=no", what));
  };
  if (count > 1) throw refusal(fmt::format("{} descriptors", count));
  const int fd = SD_LISTEN_FDS_START;
  if (::sd_is_socket_unix(fd, SOCK_STREAM, 1, nullptr, 0) <= 0)
    throw refusal("something other than a listening Unix stream socket");
  Socket socket{fd, path_of(fd)};
  if (socket.path.empty()) throw refusal("an abstract socket, which has no folder for the status file");
  return socket;
}

std::optional<std::chrono::microseconds> watchdog_timeout() {
  uint64_t timeout_us = 0;
  if (check_systemd(::sd_watchdog_enabled(0, &timeout_us), "cannot read WATCHDOG_USEC") == 0)
    return std::nullopt;
  return std::chrono::microseconds(timeout_us);
}

void notify(const std::string& assignments) {
  if (const int result = ::sd_notify(0, assignments.c_str()); result < 0)
    log(Level::kWarning, "cannot notify the service manager: " + std::generic_category().message(-result));
}

}  // namespace agentgpu::daemon::service_manager

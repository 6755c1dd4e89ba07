#include "shm/protocol.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace agentgpu::shm {
namespace {

std::string_view environment(const char* name) {
  const char* value = ::secure_getenv(name);
  return value != nullptr ? value : "";
}

std::string socket_under(std::string_view folder) { return std::string(folder) + "/agentgpu/agentgpu.sock"; }

}  // namespace

std::string listening_path(std::string_view chosen) {
  if (chosen.empty()) chosen = environment("AGENTGPU_SOCKET");
  if (!chosen.empty()) return std::string(chosen);
  const std::string_view folder = ::geteuid() == 0 ? "" : environment("XDG_RUNTIME_DIR");
  return socket_under(folder.empty() ? "/run" : folder);
}

std::string socket_path(std::string_view chosen) {
  std::string own = listening_path(chosen);
  if (!chosen.empty() || !environment("AGENTGPU_SOCKET").empty()) return own;
  const auto exists = [](const std::string& path) { return ::access(path.c_str(), F_OK) == 0; };
  const std::string system = socket_under("/run");
  return !exists(own) && !exists(lock_path(own)) && exists(system) ? system : own;
}

sockaddr_un socket_address(const std::string& path) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  if (path.size() >= sizeof address.sun_path) {
    throw std::invalid_argument("the socket's path has " + std::to_string(path.size()) +
                                " bytes; the limit is " + std::to_string(sizeof address.sun_path - 1));
  }
  path.copy(address.sun_path, path.size());
  return address;
}

std::string version_mismatch(MessageKind request, uint32_t client_version) {
  return "the client was built for version " + std::to_string(client_version) + " of the " +
         (is_about_rings(request) ? "rings" : "socket's requests") + " and the daemon for version " +
         std::to_string(version_of(request)) + "; use the libagentgpu that came with the daemon";
}

bool send_message(int socket, MessageHeader header, std::string_view body, std::span<const int> descriptors) {
  header.version = version_of(header.kind);
  header.body_bytes = static_cast<uint32_t>(body.size());
  std::string bytes(reinterpret_cast<const char*>(&header), sizeof header);
  bytes += body;

  alignas(cmsghdr) std::array<char, CMSG_SPACE(kDescriptorsMax * sizeof(int))> control{};
  iovec rest{bytes.data(), bytes.size()};
  msghdr message{};
  message.msg_iov = &rest;
  message.msg_iovlen = 1;
  if (!descriptors.empty()) {
    message.msg_control = control.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
  }
  while (rest.iov_len > 0) {
    const ssize_t sent = ::sendmsg(socket, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    rest = {static_cast<char*>(rest.iov_base) + sent, rest.iov_len - sent};
    message.msg_controllen = 0;
  }
  return true;
}

bool receive_exactly(int socket, std::span<char> bytes, std::vector<Descriptor>& descriptors) {
  while (!bytes.empty()) {
    alignas(cmsghdr) std::array<char, CMSG_SPACE(kDescriptorsMax * sizeof(int))> control{};
    iovec rest{bytes.data(), bytes.size()};
    msghdr message{};
    message.msg_iov = &rest;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    const ssize_t got = TEMP_FAILURE_RETRY(::recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
    if (got == 0) errno = 0;
    if (got <= 0) return false;
    bytes = bytes.subspan(got);
    const cmsghdr* rights = CMSG_FIRSTHDR(&message);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= rights->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
      descriptors.emplace_back(fd);
    }
  }
  return true;
}

bool ring_bell(int socket) {
  return ::send(socket, &kBell, 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1 || errno == EAGAIN;
}

}  // namespace agentgpu::shm

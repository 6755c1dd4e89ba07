#include "client/connection.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "agentgpu/agentgpu.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::client {
namespace {

constexpr timeval kReplyTimeout{kReplyTimeoutNs / 1'000'000'000, 0};

int error_code(shm::Refusal refusal) {
  switch (refusal) {
    case shm::Refusal::kInvalid: return AGENTGPU_ERROR_INVALID;
    case shm::Refusal::kVersion: return AGENTGPU_ERROR_VERSION;
    case shm::Refusal::kFull: return AGENTGPU_ERROR_FULL;
    case shm::Refusal::kUnknownClient: return AGENTGPU_ERROR_CLOSED;
    case shm::Refusal::kNoLeader: return AGENTGPU_ERROR_NO_DAEMON;
    default: return AGENTGPU_ERROR_SYSTEM;
  }
}

std::string errno_text() {
  return errno == EAGAIN ? "it did not answer in time" : std::generic_category().message(errno);
}

Uninherited make_socket(Connection::Mode mode) {
  const int type = SOCK_STREAM | SOCK_CLOEXEC | (mode == Connection::Mode::kNonBlocking ? SOCK_NONBLOCK : 0);
  const NoFork scope;
  return {scope, shm::Descriptor(shm::checked(::socket(AF_UNIX, type, 0), "cannot create a socket"))};
}

}  // namespace

std::string lasting_path(const std::string& socket) {
  const std::string absolute = std::filesystem::absolute(socket);
  return absolute.size() < sizeof(sockaddr_un::sun_path) ? absolute : socket;
}

bool await_readable(int fd, int64_t until_ns) {
  for (;;) {
    pollfd watched{fd, POLLIN, 0};
    const timespec limit = timespec_of(std::max<int64_t>(until_ns - shm::monotonic_ns(), 0));
    const int ready = ::ppoll(&watched, 1, until_ns == kNeverNs ? nullptr : &limit, nullptr);
    if (ready >= 0) return ready > 0;
    if (errno != EINTR) shm::checked(ready, "cannot wait for the daemon");
  }
}

Connection::Connection(std::string_view chosen_socket, Mode mode)
    : path_(shm::socket_path(chosen_socket)), socket_(make_socket(mode)) {
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    shm::checked(::setsockopt(fd(), SOL_SOCKET, option, &kReplyTimeout, sizeof kReplyTimeout),
                 "cannot set a timeout");
  }
  const sockaddr_un address = shm::socket_address(path_);
  if (TEMP_FAILURE_RETRY(::connect(fd(), reinterpret_cast<const sockaddr*>(&address), sizeof address)) < 0) {
    throw Error(AGENTGPU_ERROR_NO_DAEMON, "cannot reach a daemon at " + path_ + ": " + errno_text());
  }
}

Connection::Reply Connection::ask(shm::MessageKind request, shm::MessageKind expected,
                                  std::string_view body) {
  send(request, body);
  return receive(expected);
}

void Connection::send(shm::MessageKind request, std::string_view body) {
  // If the daemon has hung up, its refusal may still be there to read.
  if (!shm::send_message(fd(), {.kind = request}, body) && errno != EPIPE && errno != ECONNRESET) {
    throw Error(AGENTGPU_ERROR_NO_DAEMON, "cannot reach the daemon at " + path_ + ": " + errno_text());
  }
}

Connection::Reply Connection::receive(shm::MessageKind expected) {
  Reply reply;
  shm::MessageHeader header;
  receive(&header, sizeof header, reply.descriptors);
  if (header.magic != shm::MessageHeader::kMagic || header.body_bytes > shm::kBodyBytesMax) {
    throw Error(AGENTGPU_ERROR_NO_DAEMON, "what listens at " + path_ + " is not agentgpud");
  }
  reply.body.resize(header.body_bytes);
  receive(reply.body.data(), reply.body.size(), reply.descriptors);
  if (header.kind == shm::MessageKind::kRefused) throw Error(error_code(header.refusal), reply.body);
  if (header.kind != expected) throw Error(AGENTGPU_ERROR_SYSTEM, "the daemon answered out of turn");
  return reply;
}

void Connection::receive(void* data, size_t bytes, std::vector<shm::Descriptor>& descriptors) {
  if (shm::receive_exactly(fd(), {static_cast<char*>(data), bytes}, descriptors)) return;
  const std::string cause = errno == 0 ? "it hung up" : errno_text();
  throw Error(AGENTGPU_ERROR_NO_DAEMON, "no reply from the daemon at " + path_ + ": " + cause);
}

// NOLINTNEXTLINE(readability-make-member-function-const): it consumes what the socket holds.
bool Connection::drain() {
  std::array<char, 256> bells;
  const ssize_t got = ::recv(fd(), bells.data(), bells.size(), MSG_DONTWAIT);
  return got > 0 || (got < 0 && errno == EAGAIN);
}

bool Connection::has_hung_up() const {
  pollfd watched{fd(), POLLRDHUP, 0};
  return ::poll(&watched, 1, 0) > 0;
}

}  // namespace agentgpu::client

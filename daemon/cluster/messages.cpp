#include "daemon/cluster/messages.hpp"

#include <sys/socket.h>

#include <array>

#include "shm/atomics.hpp"

namespace agentgpu::daemon {
namespace {

using cluster::Broken;
using cluster::FrameKind;

constexpr int64_t kRequestNs = 5'000'000'000;

void await_bytes(int socket, int stop_fd, int wait_ms) {
  std::array<pollfd, 2> watched{{{socket, POLLIN, 0}, {stop_fd, POLLIN, 0}}};
  TEMP_FAILURE_RETRY(::poll(watched.data(), watched.size(), wait_ms));
  if (watched[0].revents == 0) throw Broken("no whole message came");
}

// Returns whether it is still open.
bool pass_to_peer(int socket, cluster::Peer& peer) {
  std::array<char, 1 << 16> buffer;
  ssize_t got = 0;
  do {
    got = ::recv(socket, buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (got > 0) peer.send(FrameKind::kBytes, {buffer.data(), static_cast<size_t>(got)});
  } while (got == std::ssize(buffer) && !peer.is_behind());
  return got > 0 || (got < 0 && errno == EAGAIN);
}

}  // namespace

Message Message::refusal(shm::Refusal refusal, std::string_view cause) {
  return {{.kind = shm::MessageKind::kRefused, .refusal = refusal}, std::string(cause)};
}

Message Message::unpack(std::string_view bytes) {
  if (bytes.size() < sizeof(shm::MessageHeader)) throw Broken("it sent a message without a header");
  return {shm::body_of<shm::MessageHeader>(bytes), std::string(bytes.substr(sizeof(shm::MessageHeader)))};
}

std::string Message::packed() const { return std::string(shm::as_body(header)) + body; }

bool Message::send(int socket) const {
  std::vector<int> descriptors(files.size());
  std::ranges::transform(files, descriptors.begin(), &shm::Descriptor::get);
  return shm::send_message(socket, header, body, descriptors);
}

Refused evicted_client() {
  return {
      shm::Refusal::kUnknownClient,
      "the cluster has evicted this client, since its machine was frozen or cut off for too long, or the new "
      "leader has another number of shards"};
}

Message receive_reply(int socket, int stop_fd) {
  Message reply;
  const auto receive = [&](std::span<char> bytes) {
    if (!shm::receive_exactly(socket, bytes, reply.files)) throw Broken("the socket loop has hung up");
  };
  await_bytes(socket, stop_fd, -1);
  receive({reinterpret_cast<char*>(&reply.header), sizeof reply.header});
  reply.body.resize(reply.header.body_bytes);
  receive(reply.body);
  return reply;
}

Message receive_request(int socket, int stop_fd) {
  const auto receive = [=, until_ns = shm::monotonic_ns() + kRequestNs](std::span<char> bytes) {
    while (!bytes.empty()) {
      await_bytes(socket, stop_fd,
                  static_cast<int>(std::max<int64_t>(until_ns - shm::monotonic_ns(), 0) / 1'000'000));
      const ssize_t got = ::recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
      if (got <= 0) throw Broken("a client has hung up");
      bytes = bytes.subspan(got);
    }
  };
  Message request;
  receive({reinterpret_cast<char*>(&request.header), sizeof request.header});
  check_header(request.header);
  request.body.resize(request.header.body_bytes);
  receive(request.body);
  return request;
}

bool drain_bells(int socket) {
  std::array<char, 256> bells;
  const ssize_t got = ::recv(socket, bells.data(), bells.size(), MSG_DONTWAIT);
  return got > 0 || (got < 0 && errno == EAGAIN);
}

void relay_bytes(int socket, cluster::Peer& peer) {
  std::string unsent;
  for (bool has_left = false;;) {
    while (const std::optional<cluster::Frame> frame = peer.receive()) {
      if (frame->head.kind != FrameKind::kBytes && frame->head.kind != FrameKind::kLeave) reject(*frame);
      has_left |= frame->head.kind == FrameKind::kLeave;
      unsent += frame->body;
    }
    if (!unsent.empty())
      unsent.erase(
          0, std::max<ssize_t>(::send(socket, unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL), 0));
    if (has_left) return;
    if (unsent.size() > limits::kRelayBacklogBytes) throw Broken("a client reads too slowly");

    // The peer is always read, so that its pings are heard.
    const int events = (!peer.is_behind() ? POLLIN : 0) | (unsent.empty() ? 0 : POLLOUT);
    std::array<pollfd, 1> watched{{{socket, static_cast<short>(events), 0}}};
    peer.wait(watched);
    if ((watched[0].revents & ~POLLOUT) != 0 && !pass_to_peer(socket, peer)) break;
  }
  peer.send(FrameKind::kLeave);
  peer.close();
}

}  // namespace agentgpu::daemon

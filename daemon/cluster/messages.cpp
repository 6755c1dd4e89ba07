#include "daemon/cluster/messages.hpp"

#include <sys/socket.h>

#include <array>

#include "daemon/socket/requests.hpp"

namespace agentgpu::daemon {
namespace {

using cluster::Broken;
using cluster::FrameKind;

// A socket is read only while the peer keeps up. The peer is always read, so that its pings are heard.
constexpr size_t kUnsentBytesMax = 1 << 20;

// Returns whether it is still open.
bool pass_to_peer(int socket, cluster::Peer& peer) {
  std::array<char, 1 << 16> buffer;
  ssize_t got = 0;
  do {
    got = ::recv(socket, buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (got > 0) peer.send(FrameKind::kBytes, {buffer.data(), static_cast<size_t>(got)});
  } while (got == std::ssize(buffer) && peer.unsent_bytes() < kUnsentBytesMax);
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

Message receive_message(int socket, int stop_fd, int wait_ms) {
  std::array<pollfd, 2> watched{{{socket, POLLIN, 0}, {stop_fd, POLLIN, 0}}};
  TEMP_FAILURE_RETRY(::poll(watched.data(), watched.size(), wait_ms));
  Message message;
  shm::MessageHeader& header = message.header;
  if (watched[0].revents == 0 ||
      !shm::receive_exactly(socket, {reinterpret_cast<char*>(&header), sizeof header}, message.files))
    throw Broken("no message came");
  if (header.magic != shm::MessageHeader::kMagic || header.body_bytes > shm::kBodyBytesMax)
    throw Refused(shm::Refusal::kInvalid, "that is not agentgpu's protocol");
  if (header.version != shm::version_of(header.kind))
    throw Refused(shm::Refusal::kVersion, shm::version_mismatch(header.kind, header.version));
  message.body.resize(header.body_bytes);
  if (!shm::receive_exactly(socket, message.body, message.files)) throw Broken("no whole message came");
  return message;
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

    const int events = (peer.unsent_bytes() < kUnsentBytesMax ? POLLIN : 0) | (unsent.empty() ? 0 : POLLOUT);
    std::array<pollfd, 1> watched{{{socket, static_cast<short>(events), 0}}};
    peer.wait(watched);
    if ((watched[0].revents & ~POLLOUT) != 0 && !pass_to_peer(socket, peer)) break;
  }
  peer.send(FrameKind::kLeave);
  peer.close();
}

}  // namespace agentgpu::daemon

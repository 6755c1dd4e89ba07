#include "client/handshake.hpp"

#include <cstring>

#include "agentgpu/agentgpu.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::client {

using shm::MessageKind;

Handshake::Handshake(Connection connection, uint64_t client_id)
    : grant_{.connection = std::move(connection), .client_id = client_id} {
  const shm::AttachBody body{client_id};
  grant_.connection.send(MessageKind::kAttach, {reinterpret_cast<const char*>(&body), sizeof body});
}

bool Handshake::proceed(int64_t until_ns) {
  while (await_readable(fd(), until_ns)) {
    const NoFork scope;  // Replies bring descriptors. The daemon sends each whole, so this won't block.
    if (has_mapped_) {
      take_identity(scope);
      return true;
    }
    map_memory(scope);
  }
  return false;
}

void Handshake::map_memory(const NoFork& scope) {
  auto [body, files] = grant_.connection.receive(MessageKind::kMemory);
  const auto [shards, offset] = shm::body_of<shm::MemoryBody>(body);
  if (shards < 1 || shards > limits::kShards)
    throw std::runtime_error("the daemon named no number of shards");
  if (files.size() != 2) throw std::runtime_error("cannot receive the rings: too many open files");
  grant_.rings = {scope, shm::PerShard<shm::Segment>(files[0], shards, offset)};
  grant_.catalog = {files[1], shm::Access::kReadOnly};
  grant_.catalog_file = {scope, std::move(files[1])};
  grant_.connection.send(MessageKind::kMapped);
  has_mapped_ = true;
}

void Handshake::take_identity(const NoFork& scope) {
  Connection::Reply reply = grant_.connection.receive(MessageKind::kAttached);
  shm::AttachBody body{};
  if (reply.body.size() != sizeof body) throw std::runtime_error("the daemon gave this client no id");
  std::memcpy(&body, reply.body.data(), sizeof body);
  if (grant_.client_id == 0 && body.client_id != 0) {
    if (reply.descriptors.empty()) throw std::runtime_error("cannot receive a pass: too many open files");
    grant_.lock = {scope, std::move(reply.descriptors.front())};
  }
  grant_.client_id = body.client_id;
}

Grant attach(const std::string& socket) {
  Handshake handshake(Connection(socket), 0);
  if (!handshake.proceed(shm::monotonic_ns() + kReplyTimeoutNs)) {
    static_assert(kReplyTimeoutNs == 10'000'000'000, "the message names the limit");
    throw Error(AGENTGPU_ERROR_NO_DAEMON, "no reply from the daemon at " + socket + " within 10 s");
  }
  return handshake.take();
}

}  // namespace agentgpu::client

#include "client/admin.hpp"

#include "agentgpu/agentgpu.hpp"
#include "client/connection.hpp"

namespace agentgpu::client {
namespace {

using shm::MessageKind;

std::string naming(const std::string& program, uint32_t version) {
  if (program.size() > limits::kNameBytes || program.find('\0') != std::string::npos) {
    throw Error(AGENTGPU_ERROR_INVALID,
                "a program's name has at most " + std::to_string(limits::kNameBytes) + " bytes");
  }
  shm::VersionBody body{.program = {}, .version = version, .is_new = 0};
  program.copy(body.program.data(), program.size());
  return std::string(shm::as_body(body));
}

const shm::Descriptor& file_in(const Connection::Reply& reply) {
  if (reply.descriptors.empty())
    throw Error(AGENTGPU_ERROR_SYSTEM, "cannot receive a file: too many are open");
  return reply.descriptors.front();
}

}  // namespace

shm::Mapped<const shm::StatusPage> own_status_page(const std::string& socket) {
  return {file_in(Connection(socket).ask(MessageKind::kView, MessageKind::kDone)), shm::Access::kReadOnly};
}

shm::Mapped<const shm::StatusPage> recounted_status_page(const std::string& socket) {
  return {file_in(Connection(socket).ask(MessageKind::kRecount, MessageKind::kDone)), shm::Access::kReadOnly};
}

std::string source_of(const std::string& socket, const std::string& program, uint32_t version) {
  const Connection::Reply reply =
      Connection(socket).ask(MessageKind::kSource, MessageKind::kDone, naming(program, version));
  const auto bytes = shm::body_of<uint32_t>(reply.body);
  return {static_cast<const char*>(shm::map_file(file_in(reply), bytes, shm::Access::kReadOnly).get()),
          bytes};
}

uint32_t unload(const std::string& socket, const std::string& program) {
  return shm::body_of<uint32_t>(
      Connection(socket).ask(MessageKind::kUnload, MessageKind::kDone, naming(program, 0)).body);
}

void set_draining(const std::string& socket, bool is_draining) {
  Connection(socket).ask(is_draining ? MessageKind::kDrain : MessageKind::kStopDraining, MessageKind::kDone);
}

}  // namespace agentgpu::client

// The C ABI, but for errors and listings. No exception leaves it.
#include "client/attachment.hpp"
#include "client/error.hpp"
#include "client/key.hpp"

namespace shm = agentgpu::shm;
using agentgpu::client::fail;
using agentgpu::client::guarded;

// NOLINTNEXTLINE(readability-identifier-naming): the name is the C API's.
struct agentgpu_client : agentgpu::client::Attachment {
  using Attachment::Attachment;
};

int agentgpu_connect(const char* socket, agentgpu_client** client) {
  if (client == nullptr) return fail(AGENTGPU_ERROR_INVALID, "agentgpu_connect needs a place for the client");
  *client = nullptr;
  return guarded([&] {
    *client = new agentgpu_client(shm::socket_path(socket != nullptr ? socket : ""),
                                  agentgpu::client::reconnect_patience_ns());
  });
}

void agentgpu_disconnect(agentgpu_client* client) {
  if (client != nullptr) client->hand_over();
  delete client;
}

int agentgpu_load(const char* socket, const char* file, const char* text, size_t text_bytes,
                  agentgpu_loaded* loaded) {
  return guarded([&] {
    if (text == nullptr && text_bytes > 0) throw std::invalid_argument("agentgpu_load needs a text");
    std::string body = std::string(file != nullptr ? file : "program").substr(0, shm::kFileNameBytesMax);
    if (text_bytes > agentgpu::limits::kProgramBytes) {
      throw std::invalid_argument(body + ": a program has at most " +
                                  std::to_string(agentgpu::limits::kProgramBytes) + " bytes");
    }
    body += '\0';
    body += std::string_view(text, text_bytes);
    agentgpu::client::Connection connection(socket != nullptr ? socket : "");
    const std::string reply = connection.ask(shm::MessageKind::kLoad, shm::MessageKind::kLoaded, body).body;
    static_assert(sizeof(agentgpu_loaded) == sizeof(shm::VersionBody));
    if (loaded != nullptr) reply.copy(reinterpret_cast<char*>(loaded), sizeof *loaded);
  });
}

int agentgpu_session_of(const char* key, size_t key_bytes, agentgpu_session* session) {
  if (session == nullptr)
    return fail(AGENTGPU_ERROR_INVALID, "agentgpu_session_of needs a place for the result");
  const std::string_view text(key, key != nullptr ? key_bytes : 0);
  if (const char* problem = agentgpu::client::problem_with_key(text))
    return fail(AGENTGPU_ERROR_INVALID, problem);
  *session = agentgpu::client::hash_key(text);
  return 0;
}

agentgpu_name agentgpu_find_name(agentgpu_client* client, const char* text) {
  agentgpu_name name = 0;
  guarded([&] {
    if (text == nullptr) throw std::invalid_argument("agentgpu_find_name needs a text");
    name = client->find_name(text);
    if (name == 0) throw std::invalid_argument("no loaded program uses the name '" + std::string(text) + "'");
  });
  return name;
}

const char* agentgpu_name_text(const agentgpu_client* client, agentgpu_name name) {
  return client->name_text(name);
}

int agentgpu_submit(agentgpu_client* client, const agentgpu_input* inputs, size_t count) {
  return client->submit({inputs, count});
}

int agentgpu_shards(const agentgpu_client* client) { return static_cast<int>(client->shards()); }

int agentgpu_poll(agentgpu_client* client, agentgpu_decision* decisions, size_t capacity) {
  return client->poll({decisions, capacity});
}

int agentgpu_wait(agentgpu_client* client, agentgpu_decision* decisions, size_t capacity, int timeout_ms) {
  return client->wait({decisions, capacity}, timeout_ms);
}

int agentgpu_fd(agentgpu_client* client) { return client->fd(); }

int agentgpu_arm(agentgpu_client* client) { return client->arm(); }

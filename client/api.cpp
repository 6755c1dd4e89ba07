// The C API, except for errors (error.cpp) and listings (query.cpp). No exception leaves it.
#include "client/attachment.hpp"
#include "client/error.hpp"
#include "client/key.hpp"
#include "client/store.hpp"
#include "shm/atomics.hpp"

namespace shm = agentgpu::shm;
using agentgpu::client::fail;
using agentgpu::client::guarded;

// NOLINTNEXTLINE(readability-identifier-naming): the name is the C API's.
struct agentgpu_client : agentgpu::client::Attachment {
  using Attachment::Attachment;
};

// NOLINTNEXTLINE(readability-identifier-naming): likewise.
struct agentgpu_store : agentgpu::client::Store {
  using Store::Store;
};

int agentgpu_connect(const char* socket, agentgpu_client** client) {
  if (client == nullptr) return fail(AGENTGPU_ERROR_INVALID, "agentgpu_connect needs a place for the client");
  *client = nullptr;
  return guarded([&] {
    *client = new agentgpu_client(shm::socket_path(socket != nullptr ? socket : ""),
                                  agentgpu::client::reconnect_timeout());
  });
}

void agentgpu_disconnect(agentgpu_client* client) {
  if (client != nullptr) client->hand_over();
  delete client;
}

static int load_program(shm::MessageKind request, const char* socket, const char* file, const char* text,
                        size_t text_bytes, agentgpu_loaded* loaded) {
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
    const std::string reply = connection.ask(request, shm::MessageKind::kLoaded, body).body;
    static_assert(sizeof(agentgpu_loaded) == sizeof(shm::VersionBody));
    if (loaded != nullptr) reply.copy(reinterpret_cast<char*>(loaded), sizeof *loaded);
  });
}

int agentgpu_load(const char* socket, const char* file, const char* text, size_t text_bytes,
                  agentgpu_loaded* loaded) {
  return load_program(shm::MessageKind::kLoad, socket, file, text, text_bytes, loaded);
}

int agentgpu_load_if_absent(const char* socket, const char* file, const char* text, size_t text_bytes,
                            agentgpu_loaded* loaded) {
  return load_program(shm::MessageKind::kLoadIfAbsent, socket, file, text, text_bytes, loaded);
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

int agentgpu_store_connect(const char* socket, const agentgpu_client* client, agentgpu_store** store) {
  if (store == nullptr)
    return fail(AGENTGPU_ERROR_INVALID, "agentgpu_store_connect needs a place for the handle");
  *store = nullptr;
  return guarded([&] {
    *store = new agentgpu_store(shm::socket_path(socket != nullptr ? socket : ""),
                                client != nullptr ? client->id() : 0, agentgpu::client::reconnect_timeout());
  });
}

void agentgpu_store_disconnect(agentgpu_store* store) { delete store; }

int agentgpu_store_folder(const agentgpu_store* store, uint64_t* device, uint64_t* inode) {
  if (device != nullptr) *device = store->info().folder_device;
  if (inode != nullptr) *inode = store->info().folder_inode;
  return store->info().folder_inode != 0 ? 1 : 0;
}

int agentgpu_store_cluster(const agentgpu_store* store, int64_t* date_offset_ns) {
  if (date_offset_ns != nullptr) *date_offset_ns = store->info().date_offset_ns;
  return store->is_in_cluster() ? 1 : 0;
}

int agentgpu_store_submit(agentgpu_store* store, const agentgpu_request* requests, size_t count) {
  return guarded([&] { store->submit({requests, count}); });
}

int agentgpu_store_wait(agentgpu_store* store, int timeout_ms, agentgpu_answers* answers) {
  int is_done = 0;
  const int error = guarded([&] {
    const int64_t until_ns = timeout_ms < 0    ? agentgpu::client::kNeverNs
                             : timeout_ms == 0 ? 0
                                               : shm::monotonic_ns() + int64_t{timeout_ms} * 1'000'000;
    is_done = store->wait(until_ns) ? 1 : 0;
    if (is_done == 0 || answers == nullptr) return;
    const std::span found = store->answers();
    *answers = {found.data(), found.size()};
  });
  return error < 0 ? error : is_done;
}

int agentgpu_store_fd(const agentgpu_store* store) { return store->fd(); }

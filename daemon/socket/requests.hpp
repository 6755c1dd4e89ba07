// Answers the requests that take a single reply: all but an attach.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/engine/engine_thread.hpp"
#include "daemon/socket/relay.hpp"
#include "daemon/socket/users.hpp"
#include "daemon/storage/state_folder.hpp"
#include "daemon/storage/store_server.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::daemon {

// Ends a connection, with the cause for the client.
struct Refused : std::runtime_error {
  Refused(shm::Refusal why, const std::string& cause) : std::runtime_error(cause), refusal(why) {}
  shm::Refusal refusal;
};

struct Reply {
  shm::MessageKind kind = shm::MessageKind::kDone;
  std::string body = {};
  std::vector<shm::Descriptor> files = {};
  int held_store = -1;  // The store's file, which is sent first. The caller must release the store.
  std::optional<store::Writer> writer = {};  // The connection is to go on with the store.
  std::optional<Relay::Member> member = {};  // Or with the relay.
};

// Where the state is kept.
struct Storage {
  StateFolder* folder = nullptr;  // Null in memory, and in a cluster.
  shm::StoreInfo info = {};
};

// These throw `Refused`. The first can be used before the rest of the header has come.
void check_magic(const shm::MessageHeader& header);
void check_header(const shm::MessageHeader& header);

// For a client that has an id, which this daemon doesn't know.
Refused unknown_client();

class Requests {
 public:
  Requests(EngineThread& engine_thread, StoreServer& store, const Relay& relay, const Users& users,
           const Storage& storage)
      : engine_thread_(engine_thread), store_(store), relay_(relay), users_(users), storage_(storage) {}

  // Throws `Refused`, also for a kind that is none of these.
  Reply answer(shm::MessageKind kind, std::string_view body, const Caller& caller);
  Reply load(const program::Program& program, std::string_view text, bool if_absent, const Caller& caller);

 private:
  Reply backup(const Caller& caller);
  Reply open_store(std::string_view body, const Caller& caller);
  Reply join_relay(std::string_view body, const Caller& caller);
  Reply drain(bool is_draining, const Caller& caller);
  Reply recount(const Caller& caller);
  Reply source(std::string_view body, const Caller& caller);
  Reply unload(std::string_view body, const Caller& caller);
  Reply view(const Caller& caller);
  const program::Version& named_in(std::string_view body, const Caller& caller);

  EngineThread& engine_thread_;
  StoreServer& store_;
  const Relay& relay_;
  const Users& users_;
  const Storage& storage_;
};

}  // namespace agentgpu::daemon

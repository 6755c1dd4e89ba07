// Answers the requests that take a single reply: all but an attach.
#pragma once

#include <sys/types.h>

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

class Requests {
 public:
  // `folder` is null without a journal.
  Requests(EngineThread& engine_thread, StoreServer& store, const Relay& relay, const Users& users,
           const StateFolder* folder)
      : engine_thread_(engine_thread), store_(store), relay_(relay), users_(users), folder_(folder) {}

  // Throws `Refused`, also for a kind that is none of these.
  Reply answer(shm::MessageKind kind, std::string_view body, uid_t user);
  Reply load(const program::Program& program, std::string_view text, bool if_absent, uid_t user);

 private:
  Reply backup(uid_t user);
  Reply open_store(std::string_view body, uid_t user);
  Reply join_relay(std::string_view body, uid_t user);
  Reply drain(bool is_draining, uid_t user);
  Reply recount(uid_t user);
  Reply source(std::string_view body, uid_t user);
  Reply unload(std::string_view body, uid_t user);
  Reply view(uid_t user);
  const program::Version& named_in(std::string_view body, uid_t user);

  EngineThread& engine_thread_;
  StoreServer& store_;
  const Relay& relay_;
  const Users& users_;
  const StateFolder* folder_;
};

}  // namespace agentgpu::daemon

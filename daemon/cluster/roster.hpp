// The leader's list of clients, and who vouches for them. Any thread may use it.
//
// Silence is counted in the leader's own periods, from the start of its term. So neither a takeover, nor an
// outage of the database, nor a pause of the leader evicts anyone.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "daemon/cluster/relayed_client.hpp"

namespace agentgpu::daemon {

class Roster {
 public:
  // `on_dropped` gets each client that leaves the list.
  Roster(std::span<const uint64_t> away, std::function<void(uint64_t)> on_dropped);

  // These two return null unless the id is new, or known.
  std::shared_ptr<RelayedClient> add(uint64_t id);
  std::shared_ptr<RelayedClient> find(uint64_t id);
  void drop(uint64_t id);

  // The body of a kVouch. Throws `Broken`.
  void take_vouch(std::string_view body);
  // Returns how many it has evicted.
  size_t count_period();

  // So that a client on any machine can use a program as soon as its load has returned.
  void await_names_of(uint64_t loads, const Event& stop);

 private:
  std::function<void(uint64_t)> on_dropped_;
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<RelayedClient>> clients_;
};

}  // namespace agentgpu::daemon

#include "daemon/cluster/local_clients.hpp"

#include "cluster/peers/protocol.hpp"
#include "daemon/cluster/messages.hpp"

namespace agentgpu::daemon {

LocalClients::Relaying::Relaying(LocalClients& clients, uint64_t id) : lock{id, {}}, clients_(clients) {
  if (id == 0) {
    lock = clients.locks_.create();
  } else {
    clients.require(id);
  }
  const std::scoped_lock guard(clients.mutex_);
  ++clients.clients_[lock.client_id].relays;
}

LocalClients::Relaying::~Relaying() {
  const std::scoped_lock guard(clients_.mutex_);
  --clients_.clients_.at(lock.client_id).relays;
}

LocalClients::LocalClients(const std::string& socket) : locks_(socket + ".clients") {
  locks_.make_folder();
  for (const uint64_t id : locks_.list()) clients_[id] = {};
}

void LocalClients::require(uint64_t id) {
  const std::scoped_lock guard(mutex_);
  if (const auto found = clients_.find(id); found != clients_.end() && !found->second.is_ended) return;
  if (!has_lost_commits_) throw evicted_client();
  throw Refused(
      shm::Refusal::kUnknownClient,
      "the cluster's database has lost commits that this machine had seen; it may have been restored from a "
      "backup, or replaced by a standby that was behind");
}

void LocalClients::end_all() {
  const std::scoped_lock guard(mutex_);
  has_lost_commits_ = true;
  for (auto& [id, client] : clients_) {
    client.is_ended = true;
    locks_.remove(id);
  }
}

std::string LocalClients::vouch() {
  const std::scoped_lock guard(mutex_);
  std::string alive;
  std::string ended;
  std::erase_if(clients_, [&](const auto& entry) {
    const auto& [id, client] = entry;
    const bool has_ended = client.relays == 0 && !locks_.is_held(id);
    (has_ended ? ended : alive) += shm::as_body(id);
    if (has_ended) locks_.remove(id);
    return has_ended;
  });
  return std::string(shm::as_body(cluster::Vouch{alive.size() / sizeof(uint64_t)})) + alive + ended;
}

}  // namespace agentgpu::daemon

#include "daemon/cluster/roster.hpp"

namespace agentgpu::daemon {
namespace {

// A machine that takes longer is frozen or cut off, and gets them when it is back.
constexpr int64_t kNamesWaitNs = 1'000'000'000;
constexpr int64_t kNamesLookNs = 500'000;

}  // namespace

Roster::Roster(std::span<const uint64_t> away, std::function<void(uint64_t)> on_dropped)
    : on_dropped_(std::move(on_dropped)) {
  for (const uint64_t id : away) add(id);
}

std::shared_ptr<RelayedClient> Roster::add(uint64_t id) {
  const auto client = std::make_shared<RelayedClient>();
  const std::scoped_lock lock(mutex_);
  return id != 0 && clients_.try_emplace(id, client).second ? client : nullptr;
}

std::shared_ptr<RelayedClient> Roster::find(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  const auto found = clients_.find(id);
  return found != clients_.end() ? found->second : nullptr;
}

void Roster::drop(uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto node = clients_.extract(id);
  lock.unlock();
  if (!node) return;
  node.mapped()->drop();
  on_dropped_(id);
}

void Roster::take_vouch(std::string_view body) {
  shm::Unpacker rest(body);
  const uint64_t alive_count = rest.take<cluster::Vouch>().alive_count;
  if (rest.is_short() || body.size() % sizeof(uint64_t) != 0)
    throw cluster::Broken("it sent a broken list of clients");
  for (uint64_t i = 0; !rest.is_empty(); ++i) {
    const auto id = rest.take<uint64_t>();
    if (i >= alive_count) {
      drop(id);
    } else if (const std::shared_ptr<RelayedClient> client = find(id)) {
      client->vouch();
    }
  }
}

size_t Roster::count_period() {
  std::vector<uint64_t> silent;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, client] : clients_) {
      if (!client->count_period()) silent.push_back(id);
    }
  }
  for (const uint64_t id : silent) drop(id);
  return silent.size();
}

void Roster::await_names_of(uint64_t loads, const Event& stop) {
  const auto count_lacking = [&] {
    const std::scoped_lock lock(mutex_);
    return std::ranges::count_if(clients_,
                                 [loads](const auto& entry) { return !entry.second->has_names_of(loads); });
  };
  const int64_t until_ns = shm::monotonic_ns() + kNamesWaitNs;
  while (count_lacking() > 0 && shm::monotonic_ns() < until_ns && !stop.wait(kNamesLookNs)) {
  }
}

}  // namespace agentgpu::daemon

#include "core/version_collector.hpp"

#include <algorithm>
#include <bit>

#include "device/shard.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::core {

bool VersionCollector::is_unused(const program::Version& version) const {
  // Relaxed: it guards no other memory, and is exact once the engine has left.
  return !registry_.library.is_current(version) &&
         std::ranges::all_of(shards_, [&](const shm::Counters& shard) {
           return shm::load(shard.census.versions[version.index].sessions, std::memory_order_relaxed) == 0;
         });
}

VersionCollector::Outlook VersionCollector::outlook() const {
  Outlook outlook = Outlook::kNothing;
  for (const program::Version& version : registry_.library.versions()) {
    if (is_unused(version)) return Outlook::kNow;
    if (!registry_.library.is_current(version)) outlook = Outlook::kLater;
  }
  return outlook;
}

std::vector<uint32_t> VersionCollector::reap() {
  gather();
  std::vector<uint32_t> freeable;
  std::erase_if(candidates_, [&](const auto& entry) {
    if (!has_been_read(entry.second)) return false;
    freeable.insert(freeable.end(), entry.second.versions.begin(), entry.second.versions.end());
    return true;
  });
  return freeable;
}

// A namespace has one set of candidates at a time, so that a busy reader has a fixed tail to reach.
void VersionCollector::gather() {
  std::map<device::Space, Candidates> fresh;
  for (const program::Version& version : registry_.library.versions()) {
    if (is_unused(version) && !candidates_.contains(version.space))
      fresh[version.space].versions.push_back(version.index);
  }
  for (const auto& [port, client] : registry_.clients) {
    if (!fresh.contains(client.space)) continue;
    Candidates& candidates = fresh[client.space];
    for (const Rings& rings : client.rings) {
      if (client.is_away()) {
        spare_unread(rings, candidates.versions);
      } else {
        candidates.tails[{client.handle(), rings.shard}] = rings.decision_tail();
      }
    }
    if (candidates.versions.empty()) fresh.erase(client.space);
  }
  candidates_.merge(fresh);
}

// An idle client may stay away for months, so it holds up only the versions that its own decisions name.
// Every slot counts as a decision's first, which at worst spares one too many.
void VersionCollector::spare_unread(const Rings& rings, std::vector<uint32_t>& versions) const {
  const auto& labels = registry_.library.tables().labels;
  for (uint32_t at = rings.read_head; at != rings.decision_tail(); ++at) {
    const uint32_t state = std::bit_cast<shm::DecisionHead>(rings.outbox->decisions.at(at)).state;
    if (state < labels.size()) std::erase(versions, labels[state].version);
  }
}

bool VersionCollector::has_been_read(const Candidates& candidates) const {
  return std::ranges::all_of(candidates.tails, [this](const auto& entry) {
    const auto& [handle, shard] = entry.first;
    const auto found = registry_.clients.find(device::port_of(handle));
    return found == registry_.clients.end() || found->second.handle() != handle ||
           found->second.rings[shard].has_read(entry.second);
  });
}

}  // namespace agentgpu::core

// Finds the program versions that may be freed. One that is not current gets no new session, so once its last
// has gone, only decisions that are still unread can refer to it.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "core/registry.hpp"
#include "shm/status.hpp"

namespace agentgpu::core {

class VersionCollector {
 public:
  VersionCollector(const Registry& registry, std::span<const shm::Counters> shards)
      : registry_(registry), shards_(shards) {}

  enum class Outlook : uint8_t { kNothing, kLater, kNow };
  // May be asked while the engine runs.
  [[nodiscard]] Outlook outlook() const;

  // Returns the indexes of the versions that the caller must now free. The engine must not be running. A
  // client that doesn't read holds up only the versions of its own namespace.
  std::vector<uint32_t> reap();

 private:
  struct Candidates {
    std::vector<uint32_t> versions;
    // The tails of the decision rings when these versions were found unused, by handle and shard.
    std::map<std::pair<uint32_t, uint32_t>, uint32_t> tails;
  };

  [[nodiscard]] bool is_unused(const program::Version& version) const;
  void gather();
  void spare_unread(const Rings& rings, std::vector<uint32_t>& versions) const;
  [[nodiscard]] bool has_been_read(const Candidates& candidates) const;

  const Registry& registry_;
  std::span<const shm::Counters> shards_;
  std::map<device::Space, Candidates> candidates_;
};

}  // namespace agentgpu::core

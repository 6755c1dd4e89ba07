// Copies what can be read of a store into a new one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store/identity.hpp"

namespace agentgpu::store {

struct Salvage {
  std::optional<Identity> identity;  // Of the source, if that can be read. It is all 0 if there is no store.
  std::vector<std::string> damage;
};

// `folder` is not changed. The new store has no identity yet, and no writers. A payload is whole or left out.
Salvage salvage(const std::string& folder, const std::string& new_folder);

}  // namespace agentgpu::store

// A namespace's catalog: the names, states and versions that the numbers in records stand for. Clients map it
// read-only. Names are removed only by a restart. The entries of a freed version are reused once no unread
// decision can refer to them.
#pragma once

#include <array>
#include <cstdint>

#include "shm/records.hpp"

namespace agentgpu::shm {

struct Catalog {
  struct Version {
    Name program;
    uint16_t var_count;
    uint32_t number;  // From 1, for each program name.
    std::array<Name, limits::kVars> vars;
  };
  struct State {
    uint32_t version;  // An index into `versions`.
    Name name;
    Name effect;
    Name queue;
    std::array<Name, limits::kArgs> args;
  };

  // Both are stored with release after the names, for the acquires in `Channel`. States and versions are
  // published by the decisions that name them.
  uint32_t name_count;  // Above the highest name. Name 0 is empty, and so are those that a restart has freed.
  uint32_t published_count;
  std::array<Name, limits::kNames> published;  // In the order of their publishing, without name 0.
  std::array<std::array<char, limits::kNameBytes + 1>, limits::kNames> names;
  std::array<Version, limits::kVersions> versions;
  std::array<State, limits::kLoadedStates> states;
};

static_assert(sizeof(Catalog::Version) == 200 && sizeof(Catalog::State) == 28);

}  // namespace agentgpu::shm

// For recovery: maps the journal's numbers for namespaces, names and programs to those of the registry.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/durable/decoder.hpp"
#include "core/registry.hpp"

namespace agentgpu::core {

program::NameRecord read_name(Decoder record);

struct StoredProgram {
  int64_t space = 0;
  std::string_view text = {};
  std::optional<uint32_t> number = {};
  bool is_freed = false;
  size_t block = 0;  // Where its text is.
};

// Keyed by the stored number of their first state, which is also the order in which they were loaded.
class StoredPrograms : public std::map<int64_t, StoredProgram> {
 public:
  // Takes a kProgram or a kVersion.
  void read(Decoder record, size_t block = 0);
};

class Definitions {
 public:
  struct State {
    int64_t stored = -1;
    uint32_t number = shm::kNoState;  // In the registry.
    uint16_t words_max = 0;
    uint8_t pool = 0;
    device::Space space = 0;
    device::StateEntry entry = {};
  };

  // New records use the registry's numbers, so those must equal the journal's unless a new journal is to be
  // written.
  Definitions(Registry& registry, bool may_renumber) : registry_(registry), may_renumber_(may_renumber) {}

  // Each file repeats all namespaces and names, so these accept one that is already known.
  void add_space(Decoder record);
  void add_name(Decoder record);

  // Call it after all names are added. Returns whether the journal had every name that the program uses.
  bool add_program(int64_t first_state, const StoredProgram& stored);

  [[nodiscard]] device::Space space(int64_t stored) const {
    const int16_t space = spaces_[narrow<uint8_t>(stored)];
    require(space != 0, "a record is of no known namespace");
    return static_cast<device::Space>(space - 1);
  }

  [[nodiscard]] const State* find_state(int64_t stored) const {
    const size_t i = static_cast<uint64_t>(stored) % limits::kLoadedStates;
    return stored >= 0 && i < states_.size() && states_[i].stored == stored ? &states_[i] : nullptr;
  }

  [[nodiscard]] const State& state(int64_t stored, device::Space space) const {
    const State* const found = find_state(stored);
    require(found != nullptr && found->space == space, "a session is in no known state");
    return *found;
  }

  [[nodiscard]] std::span<const device::VarEntry> vars_of(const State& state) const {
    return registry_.vars_of(state.number);
  }

 private:
  void add_states(int64_t first_stored, device::Space owner, const device::VersionEntry& version);

  Registry& registry_;
  bool may_renumber_;
  std::array<int16_t, limits::kSpaces> spaces_{};  // The registry's number + 1, or 0.
  std::vector<State> states_;
};

}  // namespace agentgpu::core

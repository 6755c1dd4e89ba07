// The namespaces and programs that a journal's records refer to, by the numbers that they have there.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "core/durable/decoder.hpp"
#include "core/registry.hpp"

namespace agentgpu::core {

// What the records of names, programs and versions say.
program::NameRecord read_name(Decoder record);

struct StoredProgram {
  int64_t space = 0;
  std::string_view text = {};
  std::optional<uint32_t> number = {};
  bool is_freed = false;
  size_t block = 0;  // Where its text is.
};

// By their first state's stored number, which is the order of their loading.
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

  // A journal goes on in the registry's numbers. Unless a new one is to be written, they must be its own.
  Definitions(Registry& registry, bool may_renumber) : registry_(registry), may_renumber_(may_renumber) {}

  // Each file repeats them all, so these take one that is known.
  void add_space(Decoder record);
  void add_name(Decoder record);

  // After the names. Returns whether the journal had all that the program uses.
  bool add_program(int64_t first_state, const StoredProgram& stored);

  [[nodiscard]] device::Space space(int64_t stored) const {
    const int16_t space = spaces_[narrow<uint8_t>(stored)];
    require(space != 0, "a record is of no known namespace");
    return static_cast<device::Space>(space - 1);
  }

  [[nodiscard]] const State& state(int64_t stored, device::Space space) const {
    const size_t i = static_cast<uint64_t>(stored) % limits::kLoadedStates;
    require(stored >= 0 && i < states_.size() && states_[i].stored == stored && states_[i].space == space,
            "a session is in no known state");
    return states_[i];
  }

 private:
  void add_states(int64_t first_stored, device::Space owner, const device::VersionEntry& version);

  Registry& registry_;
  bool may_renumber_;
  std::array<int16_t, limits::kSpaces> spaces_{};  // The registry's number + 1, or 0.
  std::vector<State> states_;
};

}  // namespace agentgpu::core

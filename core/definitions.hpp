// The namespaces and programs that a journal's records refer to, by the numbers that they have there.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/fields.hpp"
#include "core/registry.hpp"

namespace agentgpu::core {

class Definitions {
 public:
  struct State {
    uint32_t number = shm::kNoState;  // In the registry.
    uint16_t words_max = 0;
    uint8_t pool = 0;
    device::Space space = 0;
    device::StateEntry entry = {};
  };

  // A journal goes on in the registry's numbers. Unless a new one is to be written, they must be its own.
  Definitions(Registry& registry, bool may_renumber) : registry_(registry), may_renumber_(may_renumber) {}

  // Each file repeats them all, so these pass over one that is known.
  void add_space(Fields fields);
  void add_program(Fields fields);

  [[nodiscard]] device::Space space(int64_t stored) const {
    const int16_t space = spaces_[narrow<uint8_t>(stored)];
    require(space != 0, "a record is of no known namespace");
    return static_cast<device::Space>(space - 1);
  }

  [[nodiscard]] const State& state(int64_t stored, device::Space space) const {
    const auto i = static_cast<size_t>(stored);
    require(i < states_.size() && states_[i].number != shm::kNoState && states_[i].space == space,
            "a session is in no known state");
    return states_[i];
  }

 private:
  Registry& registry_;
  bool may_renumber_;
  std::array<int16_t, limits::kSpaces> spaces_{};  // The registry's number + 1, or 0.
  std::vector<State> states_;
};

}  // namespace agentgpu::core

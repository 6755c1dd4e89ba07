// A program's signature is all that its compiled routes depend on: its routines, which of them runs when, and
// the shape of each state. Names and first values are not part of it.
#pragma once

#include <cstdint>
#include <iterator>
#include <vector>

#include "program/program.hpp"

namespace agentgpu::program {

inline std::vector<int64_t> signature_of(const Program& program) {
  std::vector<int64_t> words{std::ssize(program.routines), std::ssize(program.states), program.open,
                             static_cast<int64_t>(program.vars.size() - setting_count(program))};
  for (const Routine& routine : program.routines) {
    words.insert(words.end(), {std::ssize(routine.words), routine.instruction_count});
    words.insert(words.end(), routine.words.begin(), routine.words.end());
  }
  for (const State& state : program.states) {
    words.insert(words.end(),
                 {std::ssize(state.on), state.enter, state.stay, std::ssize(state.args), state.is_final,
                  state.has_timeout, state.times_delivery, state.has_report(), state.queue.empty()});
    words.insert(words.end(), state.on.begin(), state.on.end());
  }
  return words;
}

}  // namespace agentgpu::program

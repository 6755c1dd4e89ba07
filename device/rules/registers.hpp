// The frame of a step whose routes are compiled. Every index into it is a constant, so it needs no memory.
#pragma once

#include <array>

#include "device/rules/frame.hpp"

namespace agentgpu::device {

class Registers {
 public:
  AGENTGPU_LANE int64_t& operator[](size_t word) { return words_[word]; }

  // The general path and the journal's notes work on a `Frame`. These move a range of words to or from one.
  template <uint32_t First, uint32_t End, uint32_t Stride>
  AGENTGPU_LANE void load(Frame<Stride> frame) {
    AGENTGPU_UNROLL
    for (uint32_t word = First; word < End; ++word) words_[word] = frame[word];
  }
  template <uint32_t First, uint32_t End, uint32_t Stride>
  AGENTGPU_LANE void store(Frame<Stride> frame) const {
    AGENTGPU_UNROLL
    for (uint32_t word = First; word < End; ++word) frame[word] = words_[word];
  }

  // What rules that ended in `state` have left for `Transition::apply`.
  template <uint32_t Stride>
  AGENTGPU_LANE void store_results(Frame<Stride> frame, const StateEntry& state) const {
    frame[bytecode::kPending] = words_[bytecode::kPending];
    frame[bytecode::kTimeoutMs] = words_[bytecode::kTimeoutMs];
    AGENTGPU_UNROLL
    for (uint32_t i = 0; i < limits::kArgs; ++i) {
      if (i < state.arg_count) frame[bytecode::kFirstArg + i] = words_[bytecode::kFirstArg + i];
    }
  }

 private:
  std::array<int64_t, bytecode::kFirstTemporary> words_{};
};

}  // namespace agentgpu::device

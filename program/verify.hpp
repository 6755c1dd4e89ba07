// The bytecode verifier. It proves all that the interpreter relies on without checking, so that a bug in the
// compiler is a refused load and not a stray write in the engine.
#pragma once

#include <stdexcept>

#include "program/program.hpp"

namespace agentgpu::program {

class Unsound : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// Throws `Unsound`, saying what does not hold.
void verify(const Program& program);

}  // namespace agentgpu::program

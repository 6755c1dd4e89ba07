// Random valid programs that cover the whole language.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/oracle/program.hpp"
#include "tests/oracle/rng.hpp"

namespace oracle {

// All programs draw their names from the same few lists, each in its own order.
Program random_program(Rng& rng, const std::string& name);

// Always the same few random programs, which the tests' build compiles to C++.
std::vector<Program> sample_programs();

// The program after a small edit, so that most of its rules are the same in both versions.
Program random_revision(Rng& rng, Program program);

}  // namespace oracle

// Random valid programs of amounts and claims.
#pragma once

#include <vector>

#include "tests/oracle/program.hpp"
#include "tests/oracle/rng.hpp"

namespace oracle {

// So many of each kind.
std::vector<Program> random_sharing_programs(Rng& rng, int count);

// Always the same amount and claim, which the tests' build compiles to C++.
std::vector<Program> sharing_samples();

}  // namespace oracle

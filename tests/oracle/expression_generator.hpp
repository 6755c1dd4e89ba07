// Random values and expressions.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/oracle/expression.hpp"
#include "tests/oracle/rng.hpp"

namespace oracle {

// Often small; otherwise at the edge of some width, or of any size.
int64_t random_value(Rng& rng);

class ExpressionGenerator {
 public:
  // The expressions read only these vars and fields.
  ExpressionGenerator(Rng& rng, std::vector<std::string> vars, std::vector<std::string> fields = {});

  Expression any();
  // A guard that tends to go both ways.
  Expression condition();
  // A guard that seldom holds.
  Expression rare_condition();
  // A count, mostly a few copies. Some are negative, at the limit or beyond it.
  Expression count();
  // A timeout or deadline. Most are a few ms, so that they fire and often tie.
  Expression duration();

 private:
  Expression leaf();
  Expression tree(int64_t depth);
  Expression spine(int64_t depth);
  Expression reduced(Op op, int64_t by);

  Rng& rng_;
  std::vector<std::string> vars_;
  std::vector<std::string> fields_;
};

}  // namespace oracle

// Reads a program's text, so that the model can run programs that people wrote.
#pragma once

#include <string_view>

#include "tests/oracle/program.hpp"

namespace oracle {

// They are for valid text, and throw at what they can't read. A `-` before a number becomes an operator.
Expression read_expression(std::string_view text);
Program read_program(std::string_view toml);

}  // namespace oracle

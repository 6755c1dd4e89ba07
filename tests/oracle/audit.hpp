// What must be true of amounts and claims whenever an engine has nothing to do, however its rounds fell.
#pragma once

#include <map>
#include <string>

#include "tests/oracle/messages.hpp"
#include "tests/oracle/program.hpp"

namespace oracle {

struct Audited {
  const Program* program = nullptr;
  Inspection inspection = {};
  int64_t name = 0;  // What a claim calls it.
};

// Takes all sessions of a namespace, by key, and throws at the first thing that is wrong. Returns how many
// wait.
size_t audit(const std::map<std::string, Audited>& sessions);

}  // namespace oracle

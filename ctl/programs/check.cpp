// `agentgpuctl check FILE`: what a load would say, without a daemon.
#include <fmt/format.h>

#include "ctl/commands.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/programs/source.hpp"
#include "program/compile.hpp"

namespace agentgpu::ctl {

int run_check(const Options& options, const std::string& file) {
  const program::Program program = program::compile(read_program(file), file);
  const size_t states = program.states.size() - 1;  // `faulted` is not the user's.
  if (options.json) {
    Json object = Json::object();
    object.set("program", program.name).set("states", states);
    object.set("events", program.events.size()).set("vars", program.vars.size()).print();
  } else {
    fmt::print("{}: program {} is valid (states: {}, events: {}, vars: {})\n", printable(file), program.name,
               states, program.events.size(), program.vars.size());
  }
  return kDone;
}

}  // namespace agentgpu::ctl

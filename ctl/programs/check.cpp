// `agentgpuctl check FILE`: what a load would say, without a daemon.
#include <fmt/format.h>

#include "ctl/commands.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/programs/source.hpp"
#include "program/compile.hpp"
#include "program/native/compiled_programs.hpp"

namespace agentgpu::ctl {

int run_check(const Options& options, const std::string& file) {
  const program::Program program = program::compile(read_program(file), file);
  const size_t states = program.states.size() - 1;  // `faulted` is not the user's.
  const bool is_compiled = program::find_compiled(program) != nullptr;
  if (options.json) {
    Json object = Json::object();
    object.set("program", program.name).set("states", states);
    object.set("events", program.events.size()).set("vars", program.vars.size());
    object.set("compiled", is_compiled).print();
  } else {
    fmt::print("{}: program {} is valid (states: {}, events: {}, vars: {})\n", printable(file), program.name,
               states, program.events.size(), program.vars.size());
    fmt::print("its routes are {} in this build\n", is_compiled ? "compiled" : "interpreted");
  }
  return kDone;
}

}  // namespace agentgpu::ctl

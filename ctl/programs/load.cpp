// `agentgpuctl load FILE` and `unload PROGRAM`.
#include <fmt/format.h>

#include "agentgpu/agentgpu.hpp"
#include "client/admin.hpp"
#include "ctl/commands.hpp"
#include "ctl/output/json.hpp"
#include "ctl/programs/source.hpp"

namespace agentgpu::ctl {

int run_load(const Options& options, const std::string& file) {
  const agentgpu_loaded loaded = load(file, read_program(file), options.socket);
  const std::string_view name = loaded.program;
  const bool is_new = loaded.is_new != 0;
  if (options.json) {
    Json::object().set("program", name).set("version", loaded.version).set("new", is_new).print();
  } else {
    fmt::print("{} version {} {}\n", name, loaded.version, is_new ? "loaded" : "was already loaded");
  }
  return kDone;
}

int run_unload(const Options& options, const std::string& program) {
  const uint32_t version = client::unload(options.socket, program);
  if (options.json) {
    Json::object().set("program", program).set("version", version).print();
  } else {
    fmt::print("{} version {} unloaded; any sessions that it has go on\n", program, version);
  }
  return kDone;
}

}  // namespace agentgpu::ctl

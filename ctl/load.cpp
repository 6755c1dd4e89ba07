// `agentgpuctl load FILE`: gives a program to the daemon.
#include <fmt/format.h>

#include "agentgpu/agentgpu.hpp"
#include "ctl/commands.hpp"
#include "ctl/json.hpp"
#include "ctl/source.hpp"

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

}  // namespace agentgpu::ctl

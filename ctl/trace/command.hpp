// The flags of `agentgpuctl trace`. Only main.cpp includes this.
#pragma once

#include <CLI/CLI.hpp>

#include "ctl/trace/print.hpp"

namespace agentgpu::ctl {

inline void add_flags(CLI::App& command, TraceOptions& options) {
  command.add_option("FILE", options.files, "Traces or folders of them, gzipped or not; - is standard input")
      ->required();
}

}  // namespace agentgpu::ctl

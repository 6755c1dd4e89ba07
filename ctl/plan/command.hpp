// The flags of `agentgpuctl plan`. Only main.cpp compiles this, since CLI11 is slow to.
#pragma once

#include <CLI/CLI.hpp>

#include "ctl/plan/flags.hpp"
#include "ctl/plan/plan.hpp"

namespace agentgpu::ctl::plan {

inline void add_flags(CLI::App& command, PlanOptions& options) {
  add_flags(command, options.load);
  add_sweep_flags(command, options.sweep);
  command.add_option("--report", options.report, "Also write a page with plots")
      ->type_name("FILE.html")
      ->check(is_named);
}

}  // namespace agentgpu::ctl::plan

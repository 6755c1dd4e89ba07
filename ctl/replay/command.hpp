// The flags of `replay`. Only main.cpp compiles this.
#pragma once

#include <CLI/CLI.hpp>

#include "ctl/harness/harness.hpp"
#include "ctl/plan/flags.hpp"
#include "ctl/replay/replay.hpp"

namespace agentgpu::ctl {

inline void add_flags(CLI::App& command, ReplayOptions& options) {
  plan::add_flags(command, options.load);
  plan::add_sweep_flags(command, options.sweep);
  command.add_option("--policy", options.policies, "Of the scheduler (default: cohort); a,b compares")
      ->check(CLI::IsMember(shm::Policy::kNames))
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("NAME,");
  command.add_option("--max-batch", options.max_batch, "The most events of a cohort (default: 1024)")
      ->check(CLI::Range(1U, limits::kCohort).description(""))
      ->type_name("N");
  command.add_option("--clock", options.clock, "real goes through a private daemon (default: virtual)")
      ->check(CLI::IsMember({"virtual", "real"}));
  command.add_option("--engine", options.engine, "For that daemon (default: auto)")
      ->check(CLI::IsMember({"auto", "cuda", "cpu"}));
  command.add_option("--clients", options.clients, "Connections (default: as many as the load needs)")
      ->check(CLI::Range(1U, harness::kClientsMax).description(""))
      ->type_name("N");
}

}  // namespace agentgpu::ctl

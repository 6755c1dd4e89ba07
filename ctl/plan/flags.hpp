// The flags that `plan` and `replay` share. Only main.cpp compiles this, since CLI11 is slow to.
#pragma once

#include <CLI/CLI.hpp>
#include <stdexcept>
#include <string>

#include "ctl/plan/options.hpp"
#include "shm/duration.hpp"

namespace agentgpu::ctl::plan {

// For `transform`: turns "50ms" into its nanoseconds.
inline CLI::Validator duration_in_ns() {
  const auto rewrite = [](std::string& text) -> std::string {
    try {
      text = std::to_string(shm::parse_duration_ns(text));
      return "";
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
  };
  return {rewrite, ""};
}

inline void add_flags(CLI::App& command, LoadOptions& load) {
  CLI::Option* files = command.add_option("FILE", load.files, "Traces, or folders of them, as for `trace`");
  command.add_flag("--primary", load.primary, "The primary load, in place of files")->excludes(files);
  command.add_option("--duration", load.duration_ns, "Of a generated load (default: 60s)")
      ->transform(duration_in_ns())
      ->type_name("TIME");
  command.add_option("--seed", load.seed, "Of a generated load (default: 1)");
  CLI::Option* group =
      command.add_option("--group", load.group, "What a cohort's events share (default: route)")
          ->check(CLI::IsMember({"route", "class"}));
  CLI::Option* program =
      command.add_option("--program", load.program, "Group by the compiled routes of this program or preset")
          ->excludes(group)
          ->type_name("PROGRAM");
  command.add_option("--map", load.maps, "What a route or class is to the program; may be repeated")
      ->needs(program)
      ->allow_extra_args(false)
      ->type_name("ROUTE=STATE/EVENT");
}

// For a `Setting`, or for a type with a list in each of its fields.
template <typename Values>
void add_setting_flags(CLI::App& command, Values& values) {
  command.add_option("--sessions", values.sessions, "Generate the load of this many sessions at once")
      ->check(CLI::Range(1U, kSessionsMax).description(""))
      ->type_name("C");
  command.add_option("--min-batch", values.min_batch, "The fewest events of a cohort (default: 256)")
      ->check(CLI::Range(1U, kMinBatchMax).description(""))
      ->type_name("K");
  command.add_option("--deadline", values.deadline_ns, "How long an event may wait (default: 50ms)")
      ->transform(duration_in_ns())
      ->type_name("TIME");
}

}  // namespace agentgpu::ctl::plan

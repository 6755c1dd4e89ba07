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

// An unset shell variable would pass for no flag.
inline std::string is_named(const std::string& name) { return name.empty() ? "the name is empty" : ""; }

// CLI11 would read "1,050" as a list of 1 and an octal 40.
inline CLI::Validator count_up_to(uint32_t most) {
  const auto check = [most](std::string& text) -> std::string {
    if (text.find_first_not_of("0123456789") != std::string::npos)
      return "write a count in digits, such as 100000";
    if (text.size() < 2 || text.front() != '0') return CLI::Range(1U, most)(text);
    return "a comma parts the values of a sweep, so write 100000 and not 100,000";
  };
  return {check, ""};
}

inline void add_flags(CLI::App& command, LoadOptions& load) {
  CLI::Option* files = command.add_option("FILE", load.files, "Traces, or folders of them, as for `trace`");
  command.add_flag("--primary", load.primary, "The primary load, in place of files")->excludes(files);
  command.add_option("--duration", load.duration_ns, "Of a generated load (default: 60s)")
      ->transform(duration_in_ns())
      ->type_name("TIME");
  command.add_option("--seed", load.seed, "Of a generated load (default: 1)")
      ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""));
  CLI::Option* group =
      command.add_option("--group", load.group, "What a cohort's events share (default: route)")
          ->check(CLI::IsMember({"route", "class"}));
  CLI::Option* program =
      command.add_option("--program", load.program, "Group by the compiled routes of this program or preset")
          ->excludes(group)
          ->check(is_named)
          ->type_name("PROGRAM");
  command.add_option("--map", load.maps, "What a route or class is to the program; may be repeated")
      ->needs(program)
      ->allow_extra_args(false)
      ->type_name("ROUTE=STATE/EVENT");
}

inline void add_sweep_flags(CLI::App& command, Sweep& sweep) {
  const auto add_list = [&](const char* name, auto& values, const char* type, const char* help) {
    return command.add_option(name, values, help)->delimiter(',')->allow_extra_args(false)->type_name(type);
  };
  add_list("--sessions", sweep.sessions, "C,", "Generate the load of this many sessions at once; lists sweep")
      ->check(count_up_to(kSessionsMax));
  add_list("--min-batch", sweep.min_batch, "K,", "The fewest events of a cohort (default: 256)")
      ->check(count_up_to(kMinBatchMax));
  add_list("--deadline", sweep.deadline_ns, "TIME,", "How long an event may wait (default: 50ms)")
      ->transform(duration_in_ns());
}

}  // namespace agentgpu::ctl::plan

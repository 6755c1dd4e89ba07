// The flags of `sessions`, `tail` and `history`. Only main.cpp includes this.
#pragma once

#include <CLI/CLI.hpp>

#include "ctl/plan/flags.hpp"
#include "ctl/sessions/commands.hpp"

namespace agentgpu::ctl {

// CLI11 would take an empty value for none, and an unset shell variable would then match everything.
inline CLI::Option* add_text(CLI::App& command, const std::string& flag, std::optional<std::string>& text,
                             const std::string& help) {
  return command
      .add_option_function<std::string>(
          flag, [&text](const std::string& given) { text = given; }, help)
      ->check([](const std::string& given) { return given.empty() ? "it is empty" : ""; });
}

inline void add_flags(CLI::App& command, Filter& filter) {
  add_text(command, "--program", filter.program, "Only sessions of this program, or of NAME@...")
      ->type_name("NAME");
  add_text(command, "--state", filter.state, "Only those in this state")->type_name("NAME");
  command.add_option("--prefix", filter.prefix, "Only those whose key starts with this")->type_name("TEXT");
  command.add_option("--older-than", filter.older_than_ns, "Only those opened at least this long ago")
      ->transform(plan::duration_in_ns())
      ->type_name("TIME");
  command.add_option("--newer-than", filter.newer_than_ns, "Only those opened at most this long ago")
      ->transform(plan::duration_in_ns())
      ->type_name("TIME");
  command.add_flag("--ownerless", filter.ownerless, "Only those that no client owns");
  command.add_flag("--orphans", filter.orphans, "Only those that need an owner, and have none");
}

inline void add_flags(CLI::App& command, SessionsOptions& options) {
  add_flags(command, options.filter);
  CLI::Option* limit =
      command.add_option("--limit", options.limit, "A page's size (default: all; 50 on a terminal)")
          ->check(plan::count_up_to(UINT32_MAX))
          ->type_name("N");
  command.add_option("--after", options.after, "Go on from where a page ended")
      ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""))
      ->type_name("CURSOR");
  command.add_flag("--count", options.only_count, "Print only how many there are")->excludes(limit);
}

inline void add_flags(CLI::App& command, TailOptions& options) {
  add_text(command, "KEY", options.key, "Only this session");
  add_flags(command, options.filter);
  command.get_option("--state")->description("Only steps from or into this state");
  command.add_option("--limit", options.limit, "End after this many steps")
      ->check(plan::count_up_to(UINT32_MAX))
      ->type_name("N");
}

inline void add_flags(CLI::App& command, HistoryOptions& options) {
  command.add_option("KEY", options.key, "The session's key")->required();
  add_text(command, "--state-dir", options.state_dir, "A state folder or a backup, in place of the daemon's")
      ->type_name("DIR");
  command.add_option("--limit", options.limit, "Show only the latest this many steps (default: 1000)")
      ->check(plan::count_up_to(HistoryOptions::kLimitMax))
      ->type_name("N");
}

}  // namespace agentgpu::ctl

// The flags of `runs`, `run`, `approve`, `deny` and `signal`. Only main.cpp includes this.
#pragma once

#include <CLI/CLI.hpp>

#include "ctl/runs/commands.hpp"
#include "ctl/sessions/command.hpp"

namespace agentgpu::ctl::runs {

inline void add_flags(CLI::App& command, ListOptions& options) {
  add_text(command, "--agent", options.agent, "Only the runs of this agent or flow")->type_name("NAME");
  CLI::Option* ending =
      add_text(command, "--ending", options.ending, "Only those that ended so, such as failed")
          ->type_name("NAME");
  command.add_option("--label", options.labels, "Only those with this label; may be repeated")
      ->allow_extra_args(false)
      ->type_name("NAME=VALUE");
  add_text(command, "--since", options.since, "Only those begun since then: 12h ago, or a date in ISO 8601")
      ->type_name("WHEN");
  add_text(command, "--until", options.until, "Only those begun before then")->type_name("WHEN");
  add_text(command, "--key", options.key, "Only this run, or this chat's turns")->type_name("KEY");
  command.add_flag("--under-way", options.is_under_way, "Only those that have not ended")->excludes(ending);
  CLI::Option* orphaned =
      command.add_flag("--orphaned", options.is_orphaned, "Only those that nobody carries out")
          ->excludes(ending);
  CLI::Option* limit =
      command.add_option("--limit", options.limit, "A page's size (default: all; 50 on a terminal)")
          ->check(plan::count_up_to(UINT32_MAX))
          ->type_name("N");
  CLI::Option* after =
      add_text(command, "--after", options.after, "Go on from where a page ended")->type_name("CURSOR");
  add_text(command, "--sum", options.sum, "Add up their usage and cost by agent, ending or label:NAME")
      ->excludes(orphaned, limit, after)
      ->type_name("GROUP");
}

inline void add_flags(CLI::App& command, ShowOptions& options) {
  command
      .add_option("KEY", options.key,
                  "The key of a run, a chat or a flow, or the id or key of a call under way")
      ->required();
  add_text(command, "--report", options.report, "Write its timeline and transcript as a page")
      ->type_name("FILE.html");
}

inline CLI::App& add_flags(CLI::App& command, AnswerOptions& options) {
  command.add_option("ID", options.id, "The call's id, from `approvals`")->required();
  add_text(command, "--by", options.by, "Who answers; it is stored with the result")->type_name("NAME");
  return command;
}

inline void add_flags(CLI::App& command, SignalOptions& options) {
  command.add_option("KEY", options.key, "The key of the flow's run")->required();
  command.add_option("NAME", options.name, "The name that its `receive` waits for")->required();
  command.add_option("JSON", options.value, "The value that it receives (default: null)");
  add_text(command, "--id", options.id, "Of several signals with this id, the flow gets only the first")
      ->type_name("ID");
}

}  // namespace agentgpu::ctl::runs

// agentgpuctl: the command line, and how failures become messages and exit codes.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <functional>
#include <span>

#include "agentgpu/agentgpu.hpp"
#include "ctl/bench.hpp"
#include "ctl/calibrate/command.hpp"
#include "ctl/commands.hpp"
#include "ctl/doctor/command.hpp"
#include "ctl/graph/command.hpp"
#include "ctl/inquiry/command.hpp"
#include "ctl/json.hpp"
#include "ctl/monitor/command.hpp"
#include "ctl/plan/command.hpp"
#include "ctl/replay/command.hpp"
#include "ctl/text.hpp"
#include "ctl/trace/command.hpp"
#include "ctl/user.hpp"
#include "daemon/decimal.hpp"
#include "program/program.hpp"
#include "program/suggest.hpp"
#include "shm/limits.hpp"

namespace agentgpu::ctl {
namespace {

constexpr uint32_t kDemoClientsMax = 256;  // Within the usual limit of 1,024 open files.
constexpr const char* kProgramHelp = "A program in TOML, or a preset's name";
constexpr const char* kNewFolderHelp = "A new or empty folder";

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "agentgpuctl " AGENTGPU_VERSION);
    app_.require_subcommand(0, 1);
    add_common_options(app_);
    add_daemon_commands();
    add_monitor_commands();
    add_doctor();
    add_program_commands();
    add_graph();
    add_state_commands();
    add_drain();
    add_bench();
    add_demo();
    add_trace();
    add_plan();
    add_replay();
    add_calibrate();
    daemon::read_numbers_as_decimal(app_);
    app_.footer("Examples:\n" + examples_ +
                "\nExit codes: 0 done, 1 the input or a check failed, 2 wrong usage, 3 no daemon.");
  }

  // Throws `CLI::ParseError` for wrong usage.
  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& help_or_version) {
      return app_.exit(help_or_version);
    } catch (const CLI::ExtrasError&) {
      refuse_unknown_command();
      throw;
    }
    if (!chosen_) {
      throw CLI::RequiredError(app_.get_subcommands().empty() ? "A command" : "One of verify and salvage");
    }
    if (user_) become(*user_, options_);
    return chosen_();
  }

 private:
  void refuse_unknown_command() const {
    const CLI::App* level = &app_;
    while (!level->get_subcommands().empty()) level = level->get_subcommands().front();
    std::vector<std::string> names;
    for (const CLI::App* command : level->get_subcommands({})) names.push_back(command->get_name());
    const std::vector<std::string> typed = level->remaining();
    if (names.empty() || typed.empty() || typed.front().starts_with('-')) return;
    throw CLI::ValidationError("unknown command " + program::quote(typed.front()) +
                               program::suggest(typed.front(), names));
  }

  void add_common_options(CLI::App& app) {
    app.add_option("--socket", options_.socket, "The daemon's; else $AGENTGPU_SOCKET, else the default")
        ->type_name("PATH");
    add_text(app, "--user", user_, "As root: act as this user, in that user's namespace")->type_name("USER");
    app.add_flag("--json", options_.json, "Print one JSON object, also for an error");
  }

  CLI::App& add(const std::string& name, const std::string& summary, const std::string& example,
                std::function<int()> action, CLI::App* group = nullptr) {
    CLI::App& command = *(group != nullptr ? group : &app_)->add_subcommand(name, summary);
    const std::string path = group != nullptr ? fmt::format("{} {}", group->get_name(), name) : name;
    const std::string example_line = fmt::format("  agentgpuctl {} {}\n", path, example);
    command.footer("Example:\n" + example_line);
    command.callback([this, action = std::move(action)] { chosen_ = action; });
    add_common_options(command);
    examples_ += example_line;
    return command;
  }

  void add_daemon_commands() {
    add("status", "Show the engine, sessions, queues and counters", "--json",
        [this] { return run_status(options_); });
    add("session", "Show one session", "order-17", [this] { return run_session(options_, key_); })
        .add_option("KEY", key_, "The session's key")
        ->required();
    add_flags(add("sessions", "List the sessions of your namespace", "--state thinking --older-than 10min",
                  [this] { return run_sessions(options_, sessions_); }),
              sessions_);
    add_flags(add("history", "Show a session's steps that the journal still holds, and their rules",
                  "order-17", [this] { return run_history(options_, history_); }),
              history_);
    add_flags(add("tail", "Print the steps of your namespace as they happen", "--prefix order-",
                  [this] { return run_tail(options_, tail_); }),
              tail_);
    add("send", "Send JSON Lines from standard input, and print the decisions",
        R"(<<< '{"session": "order-17", "open": "tool_loop"}')", [this] { return run_send(options_); });
  }

  void add_monitor_commands() {
    add_flags(add("top", "Watch rates, latency, rings, cohorts, queues and the journal", "--interval 500ms",
                  [this] { return run_top(options_, top_); }),
              top_);
    add("clients", "List the attached clients and their rings", "--json",
        [this] { return run_clients(options_); });
    add("queues", "List the worker queues, with what waits and who serves", "--json",
        [this] { return run_queues(options_); });
    add("programs", "List the loaded versions of programs, with their sessions", "--json",
        [this] { return run_programs(options_); });
  }

  void add_program_commands() {
    add("check", "Verify a program", "my_agent.toml", [this] { return run_check(options_, file_); })
        .add_option("FILE", file_, kProgramHelp)
        ->required();
    add("load", "Load a program into the daemon", "tool_loop", [this] { return run_load(options_, file_); })
        .add_option("FILE", file_, kProgramHelp)
        ->required();
    add("unload", "Let no new session start with a program", "my_agent",
        [this] { return run_unload(options_, file_); })
        .add_option("PROGRAM", file_, "Its name")
        ->required();
    add("simulate", "As send, with no daemon and on a virtual clock", "my_agent.toml < inputs.jsonl",
        [this] { return run_simulate(files_); })
        .add_option("FILE", files_, kProgramHelp)
        ->required();
  }

  void add_doctor() {
    add_flags(add("doctor", "Check the daemon, its socket, the disk and the GPU, and say what to do",
                  "--state-dir agents.state", [this] { return run_doctor(options_, doctor_); }),
              doctor_);
  }

  void add_graph() {
    add_flags(
        add("graph", "Draw a program, as Mermaid or DOT", "tool_loop --format dot | dot -Tsvg > loop.svg",
            [this] { return run_graph(options_, graph_); }),
        graph_);
  }

  void add_state_commands() {
    add("backup", "Copy a running daemon's journal, and verify the copy", "agents.backup",
        [this] { return run_backup(options_, new_folder_); })
        .add_option("DIR", new_folder_, kNewFolderHelp)
        ->required();

    CLI::App& group = *app_.add_subcommand("journal", "Verify or salvage a state folder");
    group.require_subcommand(0, 1);
    add_common_options(group);
    const size_t first_example = examples_.size();
    add(
        "verify", "Read a state folder as a daemon would, and change nothing", "agents.state",
        [this] { return run_verify(options_, folder_); }, &group)
        .add_option("DIR", folder_, "A state folder or a backup")
        ->required();
    CLI::App& salvage = add(
        "salvage", "Copy what is intact of a damaged state folder into a new one",
        "agents.state agents.salvaged", [this] { return run_salvage(options_, folder_, new_folder_); },
        &group);
    salvage.add_option("DIR", folder_, "The damaged state folder; it is not changed")->required();
    salvage.add_option("NEW_DIR", new_folder_, kNewFolderHelp)->required();
    group.footer("Example:\n" + examples_.substr(first_example));
  }

  void add_drain() {
    CLI::App& command = add("drain", "Refuse new sessions, and wait for the running ones to end",
                            "--timeout 10min", [this] { return run_drain(options_, drain_); });
    CLI::Option* timeout =
        command.add_option("--timeout", drain_.timeout_ns, "Fail if any still runs after this")
            ->transform(plan::duration_in_ns())
            ->type_name("TIME");
    command
        .add_option("--ignore", drain_.ignored,
                    "Don't wait for these programs (default: budget, which never ends)")
        ->delimiter(',')
        ->type_name("PROGRAM,...");
    CLI::Option* no_wait = command.add_flag("--no-wait", drain_.no_wait, "Return at once")->excludes(timeout);
    command.add_flag("--cancel", drain_.cancel, "Let new sessions in again")->excludes(timeout, no_wait);
  }

  void add_bench() {
    CLI::App& command =
        add("bench", "Measure the daemon's event rate and round trip", "--sessions 100000", [this] {
          bench_.socket = options_.socket;
          bench_.json = options_.json;
          return run_bench(bench_);
        });
    command.option_defaults()->always_capture_default();
    command.add_option("--sessions", bench_.sessions, "Live sessions")
        ->check(CLI::Range(1U, limits::kSessions));
    command.add_option("--seconds", bench_.seconds, "How long to measure")->check(CLI::Range(0.001, 3600.0));
  }

  void add_demo() {
    CLI::App& command =
        add("demo", "Replay agent sessions through a private daemon, and check every decision",
            "trace.csv --clients 2", [this] { return run_demo(options_, demo_); });
    command.option_defaults()->always_capture_default();
    command.add_option("TRACE", demo_.trace, "A trace or a folder of them, in place of the seeded workload");
    command.add_option("--sessions", demo_.sessions, "Sessions to replay")
        ->check(CLI::Range(1U, limits::kSessions));
    command.add_option("--clients", demo_.clients, "Client processes")
        ->check(CLI::Range(1U, kDemoClientsMax));
    command.add_option("--seed", demo_.seed, "Of the workload, or of the trace's order");
    command.add_option("--engine", demo_.engine, "For the daemon")
        ->check(CLI::IsMember({"auto", "cuda", "cpu"}));
    command.add_option("--program", demo_.program,
                       "An edited copy of tool_loop, which must decide as it does");
    command.add_flag("--untimed", demo_.is_untimed, "Check the decisions, and show no rate or latency");
  }

  void add_trace() {
    add_flags(add("trace", "Print recorded agent runs as CSV, a row for each model call",
                  "spans.jsonl.gz > calls.csv", [this] { return run_trace(options_, trace_); }),
              trace_);
  }

  void add_plan() {
    add_flags(add("plan", "Say how much of a workload could run in cohorts, and whether a GPU would pay",
                  "traces/ --sessions 1000,100000 --report plan.html",
                  [this] { return run_plan(options_, plan_); }),
              plan_);
  }

  void add_replay() {
    add_flags(add("replay", "Send a workload through the scheduler, and measure how much ran in cohorts",
                  "traces/ --sessions 100000 --policy window,cohort",
                  [this] { return run_replay(options_, replay_); }),
              replay_);
  }

  void add_calibrate() {
    add_flags(add("calibrate", "Time cohorts on each engine, and find from what size the GPU wins",
                  "tool_loop", [this] { return run_calibrate(options_, calibrate_); }),
              calibrate_);
  }

  CLI::App app_{"Inspects and drives agentgpud, the control loop of LLM agents.", "agentgpuctl"};
  std::function<int()> chosen_;
  std::string examples_;

  Options options_;
  std::string key_;
  std::optional<std::string> user_;
  std::string folder_;
  std::string new_folder_;
  std::string file_;
  std::vector<std::string> files_;
  TopOptions top_;
  SessionsOptions sessions_;
  HistoryOptions history_;
  TailOptions tail_;
  DrainOptions drain_;
  DoctorOptions doctor_;
  GraphOptions graph_;
  BenchOptions bench_;
  DemoOptions demo_;
  TraceOptions trace_;
  plan::PlanOptions plan_;
  ReplayOptions replay_;
  CalibrateOptions calibrate_;
};

int run(int argc, char** argv) {
  // Looked for here, because wrong usage stops the parser before it has seen everything.
  const std::span arguments(argv, argc);
  const bool json = std::ranges::count(arguments, std::string_view("--json")) > 0;
  const auto fail = [&](int exit_code, std::string_view cause, Json details = Json::object()) {
    if (json) {
      details.set("error", cause).print();
    } else {
      fmt::print(stderr, "agentgpuctl: {}\n", printable(cause));
    }
    return exit_code;
  };

  try {
    const int exit_code = CommandLine().run(argc, argv);
    flush_output();
    return exit_code;
  } catch (const CLI::ParseError& error) {
    return fail(kWrongUsage, fmt::format("{} (see agentgpuctl --help)", error.what()));
  } catch (const UsageError& error) {
    return fail(kWrongUsage, fmt::format("{} (see agentgpuctl --help)", error.what()));
  } catch (const Error& error) {
    return fail(exit_code_of(error), error.what());
  } catch (const program::Error& error) {
    return fail(kFailed, error.what(), Json::object().set("file", error.file()).set("line", error.line()));
  } catch (const std::exception& error) {
    return fail(kFailed, error.what());
  }
}

}  // namespace
}  // namespace agentgpu::ctl

int main(int argc, char** argv) try { return agentgpu::ctl::run(argc, argv); } catch (const std::exception&) {
  return agentgpu::ctl::kFailed;  // Not even the error could be written.
}

// agentgpuctl: the command line, and how failures become messages and exit codes.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <functional>
#include <span>

#include "agentgpu/agentgpu.hpp"
#include "ctl/bench/bench.hpp"
#include "ctl/calibrate/command.hpp"
#include "ctl/cluster/commands.hpp"
#include "ctl/cluster/url_argument.hpp"
#include "ctl/commands.hpp"
#include "ctl/doctor/command.hpp"
#include "ctl/folder/target.hpp"
#include "ctl/graph/command.hpp"
#include "ctl/monitor/command.hpp"
#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "ctl/plan/command.hpp"
#include "ctl/replay/command.hpp"
#include "ctl/runs/command.hpp"
#include "ctl/runs/private_file.hpp"
#include "ctl/sessions/command.hpp"
#include "ctl/trace/command.hpp"
#include "daemon/settings/decimal.hpp"
#include "daemon/settings/option_tree.hpp"
#include "program/program.hpp"
#include "program/suggest.hpp"
#include "shm/limits.hpp"

namespace agentgpu::ctl {
namespace {

constexpr uint32_t kDemoClientsMax = 256;  // Within the usual limit of 1,024 open files.
constexpr const char* kProgramHelp = "A program in TOML, or a preset's name";
constexpr const char* kUrlHelp = "The cluster's; - takes it from $AGENTGPU_CLUSTER";
constexpr const char* kNewFolderHelp = "A new or empty folder";

class CommandLine {
 public:
  explicit CommandLine(std::span<char*> arguments) : url_argument_(arguments) {
    app_.set_version_flag("--version", "agentgpuctl " AGENTGPU_VERSION);
    app_.require_subcommand(0, 1);
    add_common_options(app_);
    add_daemon_commands();
    add_run_commands();
    add_monitor_commands();
    add_doctor();
    add_program_commands();
    add_graph();
    add_state_commands();
    add_cluster_commands();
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
    if (daemon::print_option_tree_if_asked(app_, argc, argv)) return kDone;
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& help_or_version) {
      return app_.exit(help_or_version);
    } catch (const CLI::ExtrasError&) {
      refuse_unknown_command();
      throw;
    }
    if (!chosen_) {
      throw CLI::RequiredError(app_.get_subcommands().empty()   ? "A command"
                               : app_.got_subcommand("cluster") ? "One of status, import and export"
                                                                : "One of verify and salvage");
    }
    if (options_.folder && !options_.socket.empty()) throw CLI::ExcludesError("--folder", "--socket");
    return chosen_();
  }

 private:
  using Action = std::function<int()>;
  using Command = std::function<int(const Options&)>;

  // For a command that talks to a daemon.
  Action with_daemon(Retry retry, Command command) {
    return [this, retry, command = std::move(command)] { return Target(options_).run(retry, command); };
  }
  Action request(Command command) { return with_daemon(Retry::kIfDaemonLeaves, std::move(command)); }
  Action once(Command command) { return with_daemon(Retry::kNever, std::move(command)); }

  // For one that needs none, or starts one that keeps nothing.
  Action standalone(Command command, std::string_view hint = "") {
    return [this, command = std::move(command), hint] {
      if (options_.folder) {
        throw UsageError(fmt::format("--folder is of no use here: this `{}` reads no state folder{}",
                                     app_.get_subcommands().front()->get_name(), hint));
      }
      return Target(options_).run(Retry::kNever, command);
    };
  }

  // For one that reads a folder's files itself, and takes it from --folder or from an argument of its own.
  [[nodiscard]] std::string folder_from(const std::string& argument, const std::string& name) const {
    if (options_.folder && !argument.empty()) throw CLI::ExcludesError("--folder", name);
    if (!options_.folder && argument.empty()) throw CLI::RequiredError(name + " or --folder");
    return options_.folder.value_or(argument);
  }

  Action on_runs(Retry retry, Command command) {
    return [this, retry, command = std::move(command)] {
      Target target(options_);
      runs::check_folder(options_);
      return target.run(retry, command);
    };
  }

  int show_run() {
    std::optional<runs::PrivateFile> report;
    if (run_.report) report.emplace(*run_.report);
    return on_runs(Retry::kIfDaemonLeaves, [&](const Options& options) {
      return runs::show(options, run_.key, report ? &*report : nullptr);
    })();
  }

  int history() {
    if (options_.folder) history_.state_dir = folder_from(history_.state_dir.value_or(""), "--state-dir");
    const Target target(options_);
    return run_history(target.options(), history_);
  }

  // It starts no daemon, since it is for when none will start.
  int doctor() {
    Options options = Target(options_).options();
    if (!options.folder) return run_doctor(options, doctor_);
    Folder folder(folder_from(doctor_.state_dir, "--state-dir"));
    const std::optional<std::string> socket = folder.find_daemon();
    options.socket = socket ? *socket : folder.private_socket();
    if (!socket) doctor_.state_dir = folder.path();
    return run_doctor(options, doctor_);
  }

  int salvage() {
    if (options_.folder && new_folder_.empty()) std::swap(folder_, new_folder_);
    const std::string folder = folder_from(folder_, "DIR");
    if (new_folder_.empty()) throw CLI::RequiredError("NEW_DIR");
    return run_salvage(options_, folder, new_folder_);
  }

  int cluster_status() {
    if (options_.folder) throw UsageError("--folder is of no use here: a state folder is in no cluster");
    if (url_ && !options_.socket.empty()) throw CLI::ExcludesError("URL", "--socket");
    const std::optional<std::string> url = url_                      ? url_argument_.url_for(*url_)
                                           : options_.socket.empty() ? url_in_environment()
                                                                     : std::nullopt;
    return run_cluster_status(Target(options_).options(), url);
  }

  Action transfer(int (*command)(const Options&, const TransferOptions&)) {
    return [this, command] {
      if (options_.folder || !options_.socket.empty())
        throw UsageError("--folder and --socket are of no use here: give FOLDER and URL as arguments");
      url_argument_.refuse_as_folder(transfer_.folder);
      transfer_.url = url_argument_.url_for(transfer_.url);
      return command(options_, transfer_);
    };
  }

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
    add_text(app, "--folder", options_.folder, "A state folder: use its daemon, or start one meanwhile")
        ->type_name("FOLDER");
    add_text(app, "--user", options_.user, "As root: act as this user, in that user's namespace")
        ->type_name("USER");
    app.add_flag("--json", options_.json, "Print one JSON object, also for an error");
  }

  CLI::App& add(const std::string& name, const std::string& summary, const std::string& example,
                Action action, CLI::App* group = nullptr) {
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
    add("status", "Show the engine, sessions, queues and counters", "--json", request(run_status));
    add("session", "Show one session", "order-17",
        request([this](const Options& options) { return run_session(options, key_); }))
        .add_option("KEY", key_, "The session's key")
        ->required();
    add_flags(add("sessions", "List the sessions of your namespace", "--state thinking --older-than 10min",
                  request([this](const Options& options) { return run_sessions(options, sessions_); })),
              sessions_);
    add_flags(add("history", "Show a session's steps that the journal still holds, and their rules",
                  "order-17", [this] { return history(); }),
              history_);
    add_flags(add("tail", "Print the steps of your namespace as they happen", "--prefix order-",
                  once([this](const Options& options) { return run_tail(options, tail_); })),
              tail_);
    add("send", "Send JSON Lines from standard input, and print the decisions",
        R"(<<< '{"session": "order-17", "open": "tool_loop"}')", once(run_send));
  }

  void add_run_commands() {
    const auto reading = [this](Command command) {
      return on_runs(Retry::kIfDaemonLeaves, std::move(command));
    };
    const auto writing = [this](Command command) { return on_runs(Retry::kNever, std::move(command)); };
    add_flags(add("runs", "List the runs of Python's agents and flows, or add up their cost",
                  "--ending failed --since 12h",
                  reading([this](const Options& options) { return runs::list(options, runs_); })),
              runs_);
    add_flags(add("run", "Show one run, chat or flow, with its steps and their times",
                  "order-17 --report order-17.html", [this] { return show_run(); }),
              run_);
    add_text(add("approvals", "List the tool calls that wait for approval", "--json",
                 reading([this](const Options& options) {
                   return runs::list_approvals(options, approvals_key_);
                 })),
             "KEY", approvals_key_, "Only those of this run");
    add_text(
        add_flags(
            add("approve", "Let a waiting tool call run", R"(ID --by billing --arguments '{"euros": 20}')",
                writing([this](const Options& options) { return runs::approve(options, answer_); })),
            answer_),
        "--arguments", answer_.arguments, "Replace the call's arguments of these names")
        ->type_name("JSON");
    add_flags(add("deny", "Refuse a waiting tool call", "ID --by billing --reason 'Too much.'",
                  writing([this](const Options& options) { return runs::deny(options, answer_); })),
              answer_)
        .add_option("--reason", answer_.reason, "What the model is told");
    add_flags(add("signal", "Send a signal to a flow", R"(report-7 review '{"ok": true}')",
                  writing([this](const Options& options) { return runs::send_signal(options, signal_); })),
              signal_);
    add("cancel", "Cancel a run, or a chat's turn", "order-17",
        writing([this](const Options& options) { return runs::cancel(options, key_); }))
        .add_option("KEY", key_, "Its key")
        ->required();
  }

  void add_monitor_commands() {
    add_flags(add("top", "Watch rates, latency, rings, cohorts, queues and the journal", "--interval 500ms",
                  once([this](const Options& options) { return run_top(options, top_); })),
              top_);
    add("clients", "List the attached clients and their rings", "--json", request(run_clients));
    add("budgets", "List the shared budgets and rates, with what is spent, held and waiting", "--json",
        request(run_budgets));
    add("queues", "List the worker queues, with what waits and who serves", "--json", request(run_queues));
    add("programs", "List the loaded versions of programs, with their sessions", "--json",
        request(run_programs));
  }

  void add_program_commands() {
    add("check", "Verify a program", "my_agent.toml",
        standalone([this](const Options& options) { return run_check(options, file_); }))
        .add_option("FILE", file_, kProgramHelp)
        ->required();
    add("load", "Load a program into the daemon", "tool_loop",
        request([this](const Options& options) { return run_load(options, file_); }))
        .add_option("FILE", file_, kProgramHelp)
        ->required();
    add("unload", "Let no new session start with a program", "my_agent",
        once([this](const Options& options) { return run_unload(options, file_); }))
        .add_option("PROGRAM", file_, "Its name")
        ->required();
    add("simulate", "As send, with no daemon and on a virtual clock", "my_agent.toml < inputs.jsonl",
        standalone([this](const Options&) { return run_simulate(files_); }))
        .add_option("FILE", files_, kProgramHelp)
        ->required();
  }

  void add_doctor() {
    add_flags(add("doctor", "Check the daemon, its socket, the disk and the GPU, and say what to do",
                  "--state-dir agents.state", [this] { return doctor(); }),
              doctor_);
  }

  void add_graph() {
    add_flags(
        add("graph", "Draw a program, as Mermaid or DOT", "tool_loop --format dot | dot -Tsvg > loop.svg",
            [this] {
              const Command draw = [this](const Options& options) { return run_graph(options, graph_); };
              return (graph_.loaded ? request(draw)
                                    : standalone(draw, "; add --loaded for a program in it"))();
            }),
        graph_);
  }

  void add_state_commands() {
    add("backup", "Copy sessions and payloads from one moment, and verify the copy", "agents.backup",
        [this] { return run_backup(options_, new_folder_); })
        .add_option("DIR", new_folder_, kNewFolderHelp)
        ->required();

    CLI::App& group = *app_.add_subcommand("journal", "Verify or salvage a state folder");
    group.require_subcommand(0, 1);
    add_common_options(group);
    const size_t first_example = examples_.size();
    add(
        "verify", "Read a state folder as a daemon would, and change nothing", "agents.state",
        [this] { return run_verify(options_, folder_from(folder_, "DIR")); }, &group)
        .add_option("DIR", folder_, "A state folder or a backup, unless --folder names it");
    CLI::App& command = add(
        "salvage", "Copy what is intact of a damaged state folder into a new one",
        "agents.state agents.salvaged", [this] { return salvage(); }, &group);
    command.add_option("DIR", folder_,
                       "The damaged state folder, unless --folder names it; it is not changed");
    command.add_option("NEW_DIR", new_folder_, kNewFolderHelp);
    group.footer("Example:\n" + examples_.substr(first_example));
  }

  void add_cluster_commands() {
    CLI::App& group = *app_.add_subcommand("cluster", "Show a cluster, or move state into or out of one");
    group.require_subcommand(0, 1);
    add_common_options(group);
    const size_t first_example = examples_.size();
    add_text(add(
                 "status", "Show the leader, the lease and the machines", "--json",
                 [this] { return cluster_status(); }, &group),
             "URL", url_, "The cluster's; else $AGENTGPU_CLUSTER, else this machine's daemon is asked");

    CLI::App& into = add("import", "Copy a state folder that is not in use into a new cluster",
                         "agents.state postgresql://app@db/app", transfer(run_import), &group);
    into.add_option("FOLDER", transfer_.folder, "A state folder or a backup; it is not changed")->required();
    into.add_option("URL", transfer_.url, kUrlHelp)->required();
    into.add_option("--namespace", transfer_.space, "What the namespace of the folder's owner becomes")
        ->type_name("NAME")
        ->capture_default_str();

    CLI::App& out = add("export", "Copy a cluster's state of one moment into a state folder",
                        "postgresql://app@db/app agents.state", transfer(run_export), &group);
    out.add_option("URL", transfer_.url, kUrlHelp)->required();
    out.add_option("FOLDER", transfer_.folder, kNewFolderHelp)->required();
    out.add_option("--namespace", transfer_.space, "The cluster's namespace that becomes yours")
        ->type_name("NAME")
        ->capture_default_str();
    group.footer("Example:\n" + examples_.substr(first_example));
  }

  void add_drain() {
    CLI::App& command =
        add("drain", "Refuse new sessions, and wait for the running ones to end", "--timeout 10min",
            once([this](const Options& options) { return run_drain(options, drain_); }));
    CLI::Option* timeout =
        command.add_option("--timeout", drain_.timeout_ns, "Fail if any still runs after this")
            ->transform(plan::duration_in_ns())
            ->type_name("TIME");
    command
        .add_option(
            "--ignore", drain_.ignored,
            "Don't wait for these programs, or for NAME@... of each (default: budget, rate and claim)")
        ->delimiter(',')
        ->type_name("PROGRAM,...");
    CLI::Option* no_wait = command.add_flag("--no-wait", drain_.no_wait, "Return at once")->excludes(timeout);
    command.add_flag("--cancel", drain_.cancel, "Let new sessions in again")->excludes(timeout, no_wait);
  }

  void add_bench() {
    CLI::App& command = add("bench", "Measure the daemon's event rate and round trip", "--sessions 100000",
                            once([this](const Options& options) {
                              bench_.socket = options.socket;
                              bench_.json = options.json;
                              return run_bench(bench_);
                            }));
    command.option_defaults()->always_capture_default();
    command.add_option("--sessions", bench_.sessions, "Live sessions")
        ->check(CLI::Range(1U, limits::kSessions));
    command.add_option("--seconds", bench_.seconds, "How long to measure")->check(CLI::Range(0.001, 3600.0));
  }

  void add_demo() {
    CLI::App& command =
        add("demo", "Replay agent sessions through a private daemon, and check every decision",
            "trace.csv --clients 2",
            standalone([this](const Options& options) { return run_demo(options, demo_); }));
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
                  "spans.jsonl.gz > calls.csv",
                  standalone([this](const Options& options) { return run_trace(options, trace_); })),
              trace_);
  }

  void add_plan() {
    add_flags(add("plan", "Say how much of a workload could run in cohorts, and whether a GPU would pay",
                  "traces/ --sessions 1000,100000 --report plan.html",
                  standalone([this](const Options& options) { return run_plan(options, plan_); })),
              plan_);
  }

  void add_replay() {
    add_flags(add("replay", "Send a workload through the scheduler, and measure how much ran in cohorts",
                  "traces/ --sessions 100000 --policy window,cohort",
                  standalone([this](const Options& options) { return run_replay(options, replay_); })),
              replay_);
  }

  void add_calibrate() {
    add_flags(
        add("calibrate", "Time cohorts on each engine, and find from what size the GPU wins", "tool_loop",
            standalone([this](const Options& options) { return run_calibrate(options, calibrate_); })),
        calibrate_);
  }

  UrlArgument url_argument_;
  CLI::App app_{"Inspects and drives agentgpud, the control loop of LLM agents.", "agentgpuctl"};
  Action chosen_;
  std::string examples_;

  Options options_;
  std::string key_;
  std::string folder_;
  std::string new_folder_;
  std::string file_;
  std::vector<std::string> files_;
  TopOptions top_;
  SessionsOptions sessions_;
  HistoryOptions history_;
  TailOptions tail_;
  runs::ListOptions runs_;
  runs::ShowOptions run_;
  runs::AnswerOptions answer_;
  runs::SignalOptions signal_;
  std::optional<std::string> approvals_key_;
  std::optional<std::string> url_;
  TransferOptions transfer_;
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
    const int exit_code = CommandLine(arguments).run(argc, argv);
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

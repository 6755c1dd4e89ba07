#include "daemon/settings/flags.hpp"

#include <sched.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "daemon/settings/cluster_flags.hpp"
#include "daemon/settings/config.hpp"
#include "daemon/settings/decimal.hpp"
#include "daemon/settings/option_tree.hpp"
#include "shm/duration.hpp"

namespace agentgpu::daemon {
namespace {

constexpr int kWrongUsage = 2;
constexpr int64_t kUsualDeadlineNs = 50'000'000;

// An unset shell variable must not quietly make a daemon that keeps nothing.
std::string is_named(const std::string& path) { return path.empty() ? "the path is empty" : ""; }

// Gives CLI11 the entries whose flags the command line lacks, and remembers where each stood.
class ConfigReader final : public CLI::Config {
 public:
  explicit ConfigReader(const CLI::App& app) : app_(app) {}

  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    std::vector<std::string> flags;
    for (const CLI::Option* option : app_.get_options()) {
      if (option->get_configurable()) flags.push_back(option->get_single_name());
    }
    std::vector<CLI::ConfigItem> given;
    for (ConfigEntry& entry : read_config(file, app_.get_config_ptr()->as<std::string>(), flags)) {
      const CLI::Option& option = *app_.get_option("--" + entry.flag);
      const bool is_off = option.get_expected_max() == 0 && entry.values == std::vector<std::string>{"false"};
      const auto is_given = [](const CLI::Option* flag) { return flag->count() > 0; };
      if (is_off || is_given(&option) || std::ranges::any_of(option.get_excludes(), is_given)) continue;
      given.push_back({{}, entry.flag, entry.values});
      taken_.push_back(std::move(entry));
    }
    return given;
  }
  std::string to_config(const CLI::App* /*app*/, bool /*defaults*/, bool /*help*/,
                        std::string /*prefix*/) const override {
    throw std::logic_error("the daemon writes no config");
  }

  // If the mistake is about an entry of the file, throws it with that entry's line.
  void blame(std::string_view mistake) const {
    for (const ConfigEntry& entry : taken_) {
      if (names(mistake, "--" + entry.flag)) throw ConfigError(entry.place + ": " + std::string(mistake));
    }
  }

 private:
  static bool names(std::string_view text, const std::string& flag) {
    const size_t at = text.find(flag);
    return at != std::string_view::npos && !text.substr(at + flag.size()).starts_with('-');
  }

  const CLI::App& app_;
  mutable std::vector<ConfigEntry> taken_;
};

void declare_service_flags(CLI::App& app, Flags& flags) {
  app.add_flag("--check-config", flags.check_config,
               "Check the flags, the config file and the programs folder, and start nothing")
      ->configurable(false);
  app.add_option("--programs-dir", flags.options.programs_dir,
                 "Load its *.toml files into every namespace, and again on SIGHUP")
      ->type_name("DIR")
      ->check(is_named);
  const auto set_metrics = [&flags](const std::string& address) {
    try {
      flags.options.metrics = MetricsAddress::parse(address);
    } catch (const std::invalid_argument& error) {
      throw CLI::ValidationError("--metrics", error.what());
    }
  };
  app.add_option_function<std::string>("--metrics", set_metrics,
                                       "Serve Prometheus metrics there; a bare port is on 127.0.0.1")
      ->type_name("[HOST:]PORT");
  const auto set_level = [&flags](const std::string& name) {
    flags.log_level = static_cast<Level>(std::ranges::find(kLevelNames, name) - kLevelNames.begin());
  };
  app.add_option_function<std::string>("--log-level", set_level, "The least that is worth a line")
      ->check(CLI::IsMember(std::vector<std::string>(kLevelNames.begin(), kLevelNames.end())))
      ->default_str("info");
  app.add_flag("--until-stdin-closes", flags.until_stdin_closes,
               "Also stop when standard input ends, as a pipe does with its writer");
}

void declare_engine_flags(CLI::App& app, Options& options) {
  device::Settings& settings = options.settings;
  const auto set_engine = [&options](const std::string& name) {
    using enum RequestedEngine;
    options.engine = name == "auto" ? kAuto : name == "cuda" ? kCuda : kCpu;
  };
  app.add_option_function<std::string>("--engine", set_engine,
                                       "auto takes a GPU if one will do; cuda fails without")
      ->check(CLI::IsMember({"auto", "cuda", "cpu"}))
      ->default_str("auto");
  app.add_option("--shards", settings.shards, "How many threads or GPU blocks divide the sessions among them")
      ->check(CLI::Range(int64_t{1}, int64_t{limits::kShards}))
      ->capture_default_str();
  app.add_option("--max-sessions", settings.sessions_max, "The size of the session table")
      ->check(CLI::Range(int64_t{1}, int64_t{limits::kSessions}))
      ->capture_default_str();
  app.add_option("--retention-ms", settings.retention_ms, "How long a final session stays readable")
      ->check(CLI::Range(int64_t{0}, int64_t{1'000'000'000'000}))
      ->capture_default_str();
  const auto set_quiet_spell = [&settings](int64_t us) { settings.park_after_ns = us * 1000; };
  CLI::Option* park_after =
      app.add_option_function<int64_t>("--park-after-us", set_quiet_spell,
                                       "Park after this quiet spell, instead of when polling stops paying")
          ->check(CLI::Range(0, 1'000'000'000));
  app.add_flag_callback(
         "--no-park", [&settings] { settings.park_after_ns = device::kNever; }, "Poll even when idle")
      ->excludes(park_after);
  app.add_option_function<int>(
         "--engine-cpu", [&options](int cpu) { options.engine_cpu = cpu; },
         "Pin the engine's thread to this CPU, and further shards' to the next ones")
      ->check(CLI::Range(0, CPU_SETSIZE - 1));
  const auto set_patience = [&options](int64_t ms) { options.gpu_patience = std::chrono::milliseconds(ms); };
  app.add_option_function<int64_t>("--gpu-patience-ms", set_patience,
                                   "How long the kernel may go without a heartbeat")
      ->check(CLI::Range(1, 86'400'000))
      ->default_str(std::to_string(options.gpu_patience.count()));
  const auto turn_off = [&settings](const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      if (tuning_names().contains(name)) settings.tuning.*tuning_names().at(name) = false;
    }
  };
  app.add_option_function<std::vector<std::string>>("--gpu-without", turn_off,
                                                    "Turn off these of the kernel's optimisations")
      ->check(CLI::IsMember(tuning_names()) | CLI::IsMember({"read_ahead"}).description(""))  // Always off.
      ->delimiter(',');
}

void declare_policy_flags(CLI::App& app, shm::Policy& policy) {
  const auto& names = shm::Policy::kNames;
  const auto set_kind = [&](const std::string& name) { policy.kind = shm::kind_named(name); };
  app.add_option_function<std::string>("--policy", set_kind, "Whether events wait for others of their route")
      ->check(CLI::IsMember(std::vector<std::string>(names.begin(), names.end())))
      ->default_str(std::string(policy.name()));
  app.add_option("--min-batch", policy.min_batch, "The smallest cohort, K")
      ->check(CLI::Range(int64_t{1}, int64_t{limits::kCohort}))
      ->capture_default_str();
  app.add_option("--max-batch", policy.max_batch, "The largest cohort")
      ->check(CLI::Range(int64_t{1}, int64_t{limits::kCohort}))
      ->capture_default_str();
  const auto set_deadline = [&policy](const std::string& text) {
    try {
      shm::Policy alone = shm::kDefaultPolicy;
      policy.deadline_ns = alone.deadline_ns = shm::parse_duration_ns(text);
      shm::check(alone);
    } catch (const std::invalid_argument& error) {
      throw CLI::ValidationError("--deadline", error.what());
    }
  };
  app.add_option_function<std::string>(
         "--deadline", set_deadline,
         "By when an event must start; with eager, only for the account in status")
      ->type_name("TIME")
      ->default_str(shm::format_duration(kUsualDeadlineNs));
  app.final_callback([&app, &policy] {
    const bool needs_deadline = policy.kind != shm::Policy::Kind::kEager || app.count("--min-batch") > 0;
    if (needs_deadline && !policy.has_deadline()) policy.deadline_ns = kUsualDeadlineNs;
    if (policy.min_batch <= policy.max_batch) return;
    throw CLI::ValidationError("--max-batch",
                               "it is below the smallest cohort, " + std::to_string(policy.min_batch));
  });
}

void declare_journal_flags(CLI::App& app, Options& options) {
  app.add_option("--state-dir", options.state_dir,
                 "Keep the journal and the payloads here, and go on from what is there")
      ->type_name("DIR")
      ->check(is_named);
  const auto set_slack = [&options](int64_t kb) { options.compaction.slack_bytes = kb << 10; };
  app.add_option_function<int64_t>("--journal-slack-kb", set_slack,
                                   "What the journal may take beyond its share of the live state")
      ->check(CLI::Range(int64_t{4}, int64_t{1} << 32))
      ->default_str(std::to_string(options.compaction.slack_bytes >> 10));
}

void declare_user_flags(CLI::App& app, Options& options) {
  const auto set_mode = [&options](const std::string& octal) {
    const auto [end, error] =
        std::from_chars(octal.data(), octal.data() + octal.size(), options.socket_mode, 8);
    if (error == std::errc{} && end == octal.data() + octal.size() && options.socket_mode <= 0777) return;
    throw CLI::ValidationError("--socket-mode", "it takes three octal digits, such as 666");
  };
  app.add_option_function<std::string>("--socket-mode", set_mode, "Who may connect, as for chmod")
      ->type_name("OCTAL")
      ->default_str("660");
  const auto share = [&options](const std::vector<std::string>& rules) {
    try {
      for (const std::string& rule : rules) options.users.share(rule);
    } catch (const std::invalid_argument& error) {
      throw CLI::ValidationError("--share", error.what());
    }
  };
  app.add_option_function<std::vector<std::string>>("--share", share, "Give these users one namespace")
      ->type_name("NAME=USER,USER");
  const auto quota = [&app](const char* flag, std::optional<uint32_t>& value, uint32_t most,
                            const std::string& what) {
    app.add_option_function<uint32_t>(
           flag, [&value](uint32_t given) { value = given; },
           "The most " + what + " in a namespace; else a quarter of all, for other users")
        ->check(CLI::Range(int64_t{1}, int64_t{most}));
  };
  quota("--quota-sessions", options.users.sessions_quota, limits::kSessions, "sessions");
  quota("--quota-clients", options.users.clients_quota, limits::kClients, "clients");
  quota("--quota-programs", options.users.programs_quota, limits::kVersions, "program versions");
  app.add_option_function<uint32_t>(
         "--quota-store-mb", [&options](uint32_t given) { options.users.store_mb_quota = given; },
         "The most MiB of payloads in a namespace; else " + std::to_string(Users::kGuestStoreMb) +
             ", for other users")
      ->check(CLI::Range(int64_t{1}, int64_t{limits::kStoreMb}));
}

}  // namespace

std::optional<int> read_flags(int argc, char** argv, Flags& flags) {
  Options& options = flags.options;
  CLI::App app("Runs the control loop of LLM agents, in the foreground until SIGTERM.", "agentgpud");
  app.set_version_flag("--version", "agentgpud " AGENTGPU_VERSION);
  const auto config = std::make_shared<ConfigReader>(app);
  app.config_formatter(config);
  app.set_config("--config", "", "TOML with these flags as keys, such as min_batch = 64; flags override it")
      ->type_name("FILE")
      ->check(is_named);
  app.add_option("--socket", options.socket,
                 "Where to listen; else $AGENTGPU_SOCKET, else the run-time folder")
      ->type_name("PATH");
  declare_service_flags(app, flags);
  declare_journal_flags(app, options);
  ClusterFlags cluster(app, options, {argv, static_cast<size_t>(argc)});
  declare_engine_flags(app, options);
  declare_policy_flags(app, options.settings.policy);
  declare_user_flags(app, options);
  app.footer("Example:\n  agentgpud --state-dir agents.state --programs-dir programs");
  read_numbers_as_decimal(app);
  if (print_option_tree_if_asked(app, argc, argv)) return 0;
  try {
    app.parse(argc, argv);
    cluster.finish();
  } catch (const CLI::FileError&) {
    throw ConfigError(app.get_config_ptr()->as<std::string>() + ": there is no such file that can be read");
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) config->blame(error.what());
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  options.is_table_size_given = app.count("--max-sessions") > 0;
  return std::nullopt;
}

}  // namespace agentgpu::daemon

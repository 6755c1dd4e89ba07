#include <sched.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <csignal>

#include "daemon/daemon.hpp"
#include "daemon/log.hpp"

namespace {

namespace shm = agentgpu::shm;
namespace device = agentgpu::device;
namespace limits = agentgpu::limits;
namespace service = agentgpu::daemon;  // The C library has a global `daemon`.

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

// Before any thread starts, so that all of them inherit the mask.
shm::Descriptor catch_stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  return shm::Descriptor(shm::checked(::signalfd(-1, &signals, SFD_CLOEXEC), "cannot catch signals"));
}

// The usual soft limit is below what `limits::kClients` needs.
void raise_descriptor_limit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

// Counting on from the date keeps a restarted daemon from repeating run numbers. Microseconds stay
// below 2^53, and so exact in JSON.
uint64_t first_run() {
  using std::chrono::microseconds;
  return duration_cast<microseconds>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void declare_flags(CLI::App& app, service::Options& options) {
  device::Settings& settings = options.settings;
  app.set_version_flag("--version", "agentgpud " AGENTGPU_VERSION);
  app.add_option("--socket", options.socket,
                 "Where to listen; else $AGENTGPU_SOCKET, else the run-time folder")
      ->type_name("PATH");
  const auto set_engine = [&options](const std::string& name) {
    using enum service::EngineWish;
    options.engine = name == "auto" ? kAuto : name == "cuda" ? kCuda : kCpu;
  };
  app.add_option_function<std::string>("--engine", set_engine,
                                       "auto takes a GPU if one will do; cuda fails without")
      ->check(CLI::IsMember({"auto", "cuda", "cpu"}))
      ->default_str("auto");
  app.add_option("--max-sessions", settings.sessions_max, "The size of the session table")
      ->check(CLI::Range(int64_t{1}, int64_t{limits::kSessions}))
      ->capture_default_str();
  app.add_option("--retention-ms", settings.retention_ms, "How long a final session stays readable")
      ->check(CLI::Range(int64_t{0}, int64_t{1'000'000'000'000}))
      ->capture_default_str();
  const auto set_quiet_spell = [&settings](int64_t us) { settings.park_after_ns = us * 1000; };
  CLI::Option* park_after = app.add_option_function<int64_t>("--park-after-us", set_quiet_spell,
                                                             "The quiet spell before the engine parks")
                                ->check(CLI::Range(0, 1'000'000'000))
                                ->default_str(std::to_string(settings.park_after_ns / 1000));
  app.add_flag_callback(
         "--no-park", [&settings] { settings.park_after_ns = device::kNever; }, "Poll even when idle")
      ->excludes(park_after);
  app.add_option_function<int>(
         "--engine-cpu", [&options](int cpu) { options.engine_cpu = cpu; },
         "Pin the engine's thread to this CPU")
      ->check(CLI::Range(0, CPU_SETSIZE - 1));
}

}  // namespace

int main(int argc, char** argv) try {
  service::Options options;
  CLI::App app("Runs the control loop of LLM agents, in the foreground until SIGTERM.", "agentgpud");
  declare_flags(app, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  options.settings.first_run = first_run();
  raise_descriptor_limit();
  service::run_daemon(options, device::open_gpu, catch_stop_signals().get());
  return 0;
} catch (const std::exception& error) {
  service::log(error.what());
  return kFailed;
}

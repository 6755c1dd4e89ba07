#include "daemon/settings/command.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <system_error>
#include <thread>

#include "daemon/cluster/machine.hpp"
#include "daemon/log.hpp"
#include "daemon/programs/programs_folder.hpp"
#include "daemon/settings/address_space.hpp"
#include "daemon/settings/cluster_flags.hpp"
#include "daemon/settings/flags.hpp"
#include "journal/reader.hpp"
#include "shm/protocol.hpp"
#include "store/sqlite.hpp"

namespace agentgpu::daemon {
namespace {

enum ExitCode : uint8_t { kDone = 0, kFailed = 1, kDiskFailed = 4, kDamaged = 5 };

// What a process that lost its GPU tells the one that replaces it.
struct GpuFailure {
  static constexpr const char* kVariable = "AGENTGPUD_GPU_FAILURE";
  // A GPU that fails again within this is not tried a third time.
  static constexpr int64_t kRepeatNs = 600'000'000'000;

  int64_t at_ns = 0;
  bool is_repeat = false;
  std::string cause = {};

  static GpuFailure inherited() {
    const char* const value = std::getenv(kVariable);
    GpuFailure failure;
    std::istringstream text(value != nullptr ? value : "");
    std::getline(text >> failure.at_ns >> failure.is_repeat >> std::ws, failure.cause);
    return failure;
  }
  void bequeath() const {
    ::setenv(kVariable, fmt::format("{} {:d} {}", at_ns, is_repeat, cause).c_str(), 1);
  }
};

// Before any thread starts, so that all of them inherit the mask.
sigset_t block(std::initializer_list<int> numbers) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : numbers) sigaddset(&signals, number);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

shm::Descriptor catch_stop_signals() {
  const sigset_t signals = block({SIGTERM, SIGINT});
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // The write then fails, and is reported.
  return shm::Descriptor(shm::checked(::signalfd(-1, &signals, SFD_CLOEXEC), "cannot catch signals"));
}

void read_to_end(int fd) {
  std::array<char, 4096> ignored;
  pollfd watched{fd, POLLIN, 0};
  for (;;) {
    ::poll(&watched, 1, -1);  // It may be non-blocking.
    const ssize_t got = ::read(fd, ignored.data(), ignored.size());
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)) return;
  }
}

// Unlike a parent-death signal, a pipe follows the parent's process and not one of its threads.
void stop_when_stdin_ends(const shm::Descriptor& signals) {
  if (signals.get() == STDIN_FILENO) throw std::runtime_error("--until-stdin-closes needs a standard input");
  std::thread([] {
    read_to_end(STDIN_FILENO);
    ::kill(::getpid(), SIGTERM);
  }).detach();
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
uint64_t first_run() { return core::system_wall_ns() / 1000; }

// A fault leaves the CUDA context broken for the life of the process. Throws if there is no way back.
void come_back(char** argv, const Options& options, const GpuFailure& last, const std::string& cause) {
  const int64_t now_ns = shm::monotonic_ns();
  const GpuFailure failure{now_ns, last.at_ns != 0 && now_ns - last.at_ns < GpuFailure::kRepeatNs, cause};
  if (options.state_dir.empty() && options.cluster.url.empty())
    throw GpuLost(cause + "; without --state-dir its sessions are lost");
  if (failure.is_repeat && options.engine == RequestedEngine::kCuda)
    throw GpuLost(cause + "; the GPU has failed twice, and --engine cuda rules out the CPU");
  log_dropped_lines();
  log(Level::kError,
      fmt::format("{}; coming back from the journal{}", cause, failure.is_repeat ? ", on the CPU" : ""));
  failure.bequeath();
  ClusterFlags::bequeath(options.cluster);
  if (options.inherited)
    shm::checked(::fcntl(options.inherited->fd, F_SETFD, 0), "cannot pass on the socket");
  shm::checked(::execv("/proc/self/exe", argv), "cannot start again");
}

// What can be known without taking the socket, the state folder or the GPU, which a daemon may be using.
void check_config(const Options& options) {
  shm::socket_address(shm::listening_path(options.socket));
  check_engine_cpus(options);
  std::error_code ignored;  // The daemon may be another user, who can see more.
  const std::filesystem::file_status state = std::filesystem::status(options.state_dir, ignored);
  if (exists(state) && !is_directory(state))
    throw std::runtime_error(fmt::format("the state folder {} is not a folder", options.state_dir));
  const size_t programs = read_programs(options.programs_dir).size();
  fmt::print("the configuration is valid (programs: {})\n", programs);
}

void serve(char** argv, Flags& flags, const OpenGpu& open_gpu) {
  Options& options = flags.options;
  // Such a daemon is its parent's, and must not speak for the service that the parent may be.
  if (flags.until_stdin_closes) ::unsetenv("NOTIFY_SOCKET");
  options.inherited = service_manager::inherited_socket();
  const GpuFailure last = GpuFailure::inherited();
  if (last.at_ns != 0) ::prctl(PR_SET_NAME, "agentgpud");  // It would be "exe".
  options.recovered_from = last.cause;
  options.shuns_gpu = last.is_repeat;
  options.settings.first_run = first_run();
  raise_descriptor_limit();
  const shm::Descriptor signals = catch_stop_signals();
  if (flags.until_stdin_closes) stop_when_stdin_ends(signals);
  try {
    (options.cluster.url.empty() ? run_daemon : run_machine)(options, open_gpu, signals.get());
  } catch (const GpuLost& lost) {
    come_back(argv, options, last, lost.what());
  }
}

int fail(ExitCode code, const std::string& cause) {
  log_dropped_lines();
  log(Level::kError, cause);
  return code;
}

}  // namespace

int run_command(int argc, char** argv, const OpenGpu& open_gpu) try {
  block({SIGHUP});  // One that comes during the start is heard after it.
  Flags flags;
  if (const std::optional<int> code = read_flags(argc, argv, flags)) return *code;
  set_log_level(flags.log_level);
  fit_address_space(flags.options);
  if (flags.check_config) {
    check_config(flags.options);
  } else {
    serve(argv, flags, open_gpu);
  }
  log_dropped_lines();
  return kDone;
} catch (const journal::Damage& damage) {
  return fail(kDamaged,
              fmt::format("the journal is damaged: {}; nothing was changed; restore a backup, or see "
                          "`agentgpuctl journal salvage --help`",
                          damage.what()));
} catch (const store::Damage& damage) {
  return fail(kDamaged, fmt::format("{}; restore a backup, or see `agentgpuctl journal salvage --help`",
                                    damage.what()));
} catch (const journal::DiskError& error) {
  return fail(kDiskFailed,
              fmt::format("{}; stopping, and no client has seen what was not written", error.what()));
} catch (const std::system_error& error) {
  // The status page needs room too, and only this code tells a host to wait for some.
  const int cause = error.code().value();
  const bool is_full = cause == ENOSPC || cause == EDQUOT || cause == EFBIG;
  return fail(is_full ? kDiskFailed : kFailed, error.what());
} catch (const std::exception& error) {
  return fail(kFailed, error.what());
}

}  // namespace agentgpu::daemon

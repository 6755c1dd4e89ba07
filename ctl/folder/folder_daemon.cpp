#include "ctl/folder/folder_daemon.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <array>
#include <cstdio>
#include <thread>

#include "agentgpu/agentgpu.hpp"
#include "ctl/commands.hpp"

namespace agentgpu::ctl {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kOtherProgramTimeout = 60s;
// For an `agentgpud --state-dir` that has the folder, and has not yet said where it listens.
constexpr auto kOtherDaemonTimeout = 10s;
constexpr auto kStopTimeout = 10s;
constexpr size_t kLogBytesMax = 1 << 16;
// The most that the daemon takes. A command must not forget what the folder's usual daemon would keep.
constexpr const char* kRetentionMs = "1000000000000";

// Holds no descriptor if another process has the lock.
shm::Descriptor try_lock(const std::string& path) {
  shm::Descriptor file(shm::checked(::open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600),
                                    "cannot open " + path));
  const int result = ::flock(file.get(), LOCK_EX | LOCK_NB);
  if (result < 0 && errno == EWOULDBLOCK) return {};
  shm::checked(result, "cannot lock " + path);
  return file;
}

// Runs in the child. The daemon works in its folder, whose path may then be longer than a socket's.
int execute(const std::string& program, const std::string& folder, int input, int log, int lock) {
  ::prctl(PR_SET_PDEATHSIG, 0);  // The end of its input stops it, and in good order.
  ::setsid();
  ::dup2(input, STDIN_FILENO);
  ::dup2(log, STDOUT_FILENO);
  ::dup2(log, STDERR_FILENO);
  for (const int kept : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO, lock}) ::fcntl(kept, F_SETFD, 0);
  if (::chdir(folder.c_str()) == 0) {
    ::execl(program.c_str(), program.c_str(), "--until-stdin-closes", "--socket", kPrivateSocket,
            "--socket-mode", "600", "--engine", "cpu", "--retention-ms", kRetentionMs, "--log-level", "error",
            "--state-dir", folder.c_str(), nullptr);
  }
  std::perror(program.c_str());
  return kFailed;
}

}  // namespace

FolderDaemon::~FolderDaemon() {
  if (!process_) return;
  stdin_pipe_ = {};
  for (const auto deadline = Clock::now() + kStopTimeout; !process_->has_ended() && Clock::now() < deadline;)
    std::this_thread::sleep_for(1ms);
}

std::string FolderDaemon::await_socket() {
  for (const auto start = Clock::now();;) {
    if (const auto socket = folder_.find_daemon()) return *socket;
    const auto waited = Clock::now() - start;
    if (process_ && process_->has_ended()) {
      if (log_text().find("another agentgpud is using") == std::string::npos) {
        throw std::runtime_error(
            fmt::format("the daemon for {} {}: {}", folder_.path(), process_->ending(), log_text()));
      }
      if (waited > kOtherDaemonTimeout) {
        throw Error(AGENTGPU_ERROR_NO_DAEMON,
                    fmt::format("an agentgpud is using {}, but can't be found from there: it is still "
                                "starting, or of an earlier release. Name its socket with --socket",
                                folder_.path()));
      }
      process_.reset();
    }
    if (!process_) launch_if_due();
    if (!process_ && waited > kOtherProgramTimeout) {
      throw Error(AGENTGPU_ERROR_NO_DAEMON,
                  fmt::format("a program is running in {}, but its daemon has not answered for {} s",
                              folder_.path(), kOtherProgramTimeout.count()));
    }
    std::this_thread::sleep_for(std::min<Clock::duration>(1ms + waited / 10, 100ms));
  }
}

void FolderDaemon::launch_if_due() {
  (void)folder_.journal();  // The daemon would begin a new one.
  if (folder_.owner() != ::geteuid()) {
    throw Error(AGENTGPU_ERROR_NO_DAEMON,
                fmt::format("no daemon answers in {}, and one can be started there only as its owner",
                            folder_.path()));
  }
  const shm::Descriptor daemon_lock = try_lock(folder_.file("daemon.lock"));
  if (daemon_lock.get() < 0) return;

  std::array<int, 2> ends{};
  shm::checked(::pipe2(ends.data(), O_CLOEXEC), "cannot create a pipe");
  const shm::Descriptor input(ends[0]);
  stdin_pipe_ = shm::Descriptor(ends[1]);
  log_ = shm::Descriptor(shm::checked(::memfd_create("agentgpud-log", MFD_CLOEXEC), "cannot create a log"));
  const std::string program = fs::read_symlink("/proc/self/exe").replace_filename("agentgpud");
  const std::string folder = fs::canonical(folder_.path());
  std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, a child leaves no exit status.
  process_.emplace([&] { return execute(program, folder, input.get(), log_.get(), daemon_lock.get()); });
}

std::string FolderDaemon::log_text() const {
  std::string text(kLogBytesMax, '\0');
  text.resize(shm::checked(::pread(log_.get(), text.data(), text.size(), 0), "cannot read its log"));
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

}  // namespace agentgpu::ctl

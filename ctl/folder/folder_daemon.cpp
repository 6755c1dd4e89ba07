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

constexpr auto kOtherHostPatience = 60s;
// For an `agentgpud --state-dir` that has the folder, and has not yet said where it listens.
constexpr auto kOtherDaemonPatience = 10s;
constexpr auto kStopPatience = 10s;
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

Host::~Host() {
  if (!daemon_) return;
  lifeline_ = {};
  for (const auto deadline = Clock::now() + kStopPatience; !daemon_->has_ended() && Clock::now() < deadline;)
    std::this_thread::sleep_for(1ms);
}

std::string Host::await_daemon() {
  for (const auto start = Clock::now();;) {
    if (const auto socket = folder_.find_daemon()) return *socket;
    const auto waited = Clock::now() - start;
    if (daemon_ && daemon_->has_ended()) {
      if (last_words().find("another agentgpud is using") == std::string::npos) {
        throw std::runtime_error(
            fmt::format("the daemon for {} {}: {}", folder_.path(), daemon_->ending(), last_words()));
      }
      if (waited > kOtherDaemonPatience) {
        throw Error(AGENTGPU_ERROR_NO_DAEMON,
                    fmt::format("an agentgpud is using {}, but can't be found from there: it is still "
                                "starting, or of an earlier release. Name its socket with --socket",
                                folder_.path()));
      }
      daemon_.reset();
    }
    if (!daemon_) launch_if_due();
    if (!daemon_ && waited > kOtherHostPatience) {
      throw Error(AGENTGPU_ERROR_NO_DAEMON,
                  fmt::format("a program is running in {}, but its daemon has not answered for {} s",
                              folder_.path(), kOtherHostPatience.count()));
    }
    std::this_thread::sleep_for(std::min<Clock::duration>(1ms + waited / 10, 100ms));
  }
}

void Host::launch_if_due() {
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
  lifeline_ = shm::Descriptor(ends[1]);
  log_ = shm::Descriptor(shm::checked(::memfd_create("agentgpud-log", MFD_CLOEXEC), "cannot create a log"));
  const std::string program = fs::read_symlink("/proc/self/exe").replace_filename("agentgpud");
  const std::string folder = fs::canonical(folder_.path());
  std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, a child leaves no exit status.
  daemon_.emplace([&] { return execute(program, folder, input.get(), log_.get(), daemon_lock.get()); });
}

std::string Host::last_words() const {
  std::string words(kLogBytesMax, '\0');
  words.resize(shm::checked(::pread(log_.get(), words.data(), words.size(), 0), "cannot read its log"));
  if (words.ends_with('\n')) words.pop_back();
  return words;
}

}  // namespace agentgpu::ctl

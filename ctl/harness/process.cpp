#include "ctl/harness/process.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <system_error>

namespace agentgpu::ctl::harness {

HeldSignals::HeldSignals() {
  // If whoever started us ignores SIGCHLD, children would vanish without an exit status.
  std::signal(SIGCHLD, SIG_DFL);
  sigemptyset(&held_);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGCHLD}) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&held_, number);  // As under nohup.
  }
  pthread_sigmask(SIG_BLOCK, &held_, &before_);
}

void HeldSignals::sleep(std::chrono::milliseconds duration) const {
  const timespec timeout{.tv_sec = duration.count() / 1000, .tv_nsec = duration.count() % 1000 * 1'000'000};
  const int number = sigtimedwait(&held_, nullptr, &timeout);
  if (number < 0 || number == SIGCHLD) return;
  std::raise(number);  // Waiting took it; now it is pending again.
  throw std::runtime_error("interrupted");
}

void HeldSignals::release() const { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "agentgpuctl-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category(), name);
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Child::Child(const std::function<int()>& body) {
  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // The parent may have died before that call. _exit, because its destructors are not ours to run.
  _exit(getppid() == parent ? body() : EXIT_FAILURE);
}

Child::~Child() {
  if (wait_status_) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Child::terminate() const {
  if (!wait_status_) kill(pid_, SIGTERM);
}

int64_t Child::cpu_ns() const {
  clockid_t clock = 0;
  timespec used{};
  int error = clock_getcpuclockid(pid_, &clock);
  if (error == 0 && clock_gettime(clock, &used) != 0) error = errno;
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot read a process's CPU time");
  return used.tv_sec * 1'000'000'000 + used.tv_nsec;
}

bool Child::has_ended() {
  int status = 0;
  if (!wait_status_ && waitpid(pid_, &status, WNOHANG) == pid_) wait_status_ = status;
  return wait_status_.has_value();
}

std::string Child::ending() const {
  const int status = wait_status_.value_or(0);
  return WIFSIGNALED(status) ? fmt::format("was killed by signal {}", WTERMSIG(status))
                             : fmt::format("exited with code {}", WEXITSTATUS(status));
}

}  // namespace agentgpu::ctl::harness

#include "tests/daemon/support/process.hpp"

#include <doctest/doctest.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <fstream>
#include <iostream>
#include <sstream>
#include <thread>

namespace agentgpu::test {
namespace {

constexpr int kSkipped = 77;
constexpr int kChildFailed = 125;

bool becomes_readable(int fd) {
  pollfd watched{fd, POLLIN, 0};
  return TEMP_FAILURE_RETRY(::poll(&watched, 1, std::chrono::milliseconds(kPatience).count())) == 1;
}

}  // namespace

int scaled(int usual, int sanitized) {
  const char* scale = ::secure_getenv("AGENTGPU_SCALE");
  return (kIsSanitized ? sanitized : usual) * (scale != nullptr ? std::stoi(scale) : 1);
}

void skip(std::string_view reason) {
  fmt::print("skipped: {}\n", reason);
  std::exit(kSkipped);  // NOLINT(concurrency-mt-unsafe): no other thread runs.
}

bool eventually(const std::function<bool()>& condition) {
  const auto give_up = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > give_up) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

std::string contents_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

pid_t spawn(const std::function<int()>& body) {
  std::cout.flush();
  const pid_t child = shm::checked(::fork(), "fork");
  if (child != 0) return child;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Nobody would see a child's count of failed checks, so they must throw.
  const_cast<doctest::ContextOptions*>(doctest::getContextOptions())->abort_after = 1;
  try {
    ::_exit(body());
  } catch (const std::exception& error) {
    std::cout << "in a child: " << error.what() << '\n';
  } catch (...) {
    std::cout << "(that was in a child)\n";
  }
  std::cout.flush();
  ::_exit(kChildFailed);
}

int wait_for(pid_t child) {
  const shm::Descriptor process(static_cast<int>(shm::checked(::syscall(SYS_pidfd_open, child, 0), "pidfd")));
  const bool is_in_time = becomes_readable(process.get());
  if (!is_in_time) ::kill(child, SIGKILL);
  int status = 0;
  ::waitpid(child, &status, 0);
  CHECK_MESSAGE(is_in_time, "a child did not end");
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

bool has_ended(pid_t child) {
  siginfo_t info{};
  shm::checked(::waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT), "waitid");
  return info.si_pid != 0;
}

Child::Child(const std::function<void(const Pause&)>& body) {
  std::array<int, 2> ends{};
  shm::checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  line_ = shm::Descriptor(ends[0]);
  pid_ = spawn([&] {
    ::close(ends[0]);
    body([&] {
      char turn = 0;
      if (::send(ends[1], &turn, 1, MSG_NOSIGNAL) != 1 || ::read(ends[1], &turn, 1) != 1)
        ::_exit(kChildFailed);
    });
    return 0;
  });
  ::close(ends[1]);
  await_pause();
}

Child::~Child() {
  ::shutdown(line_.get(), SHUT_RDWR);  // Also ends a grandchild that pauses.
  if (pid_ != 0 && ::kill(pid_, SIGKILL) == 0) ::waitpid(pid_, nullptr, 0);
}

void Child::release() { REQUIRE(::send(line_.get(), "", 1, MSG_NOSIGNAL) == 1); }

void Child::await_pause() {
  char turn = 0;
  REQUIRE_MESSAGE((becomes_readable(line_.get()) && ::read(line_.get(), &turn, 1) == 1), "a child failed");
}

void Child::take_turn() {
  release();
  await_pause();
}

void Child::finish() {
  ::send(line_.get(), "", 1, MSG_NOSIGNAL);  // It may have been released, and be gone.
  REQUIRE(wait_for(std::exchange(pid_, 0)) == 0);
}

void Child::kill() {
  ::kill(pid_, SIGKILL);
  wait_for(std::exchange(pid_, 0));
}

}  // namespace agentgpu::test

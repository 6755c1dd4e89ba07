#include "tests/daemon/fixture.hpp"

#include <doctest/doctest.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "shm/atomics.hpp"
#include "shm/protocol.hpp"
#include "tests/support/programs.hpp"

namespace agentgpu::test {
namespace {

namespace fs = std::filesystem;

// As Docker's default profile does.
void refuse_io_uring() {
  std::array<sock_filter, 4> filter{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                     BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

std::string contents(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

Client connect_with_counter(const Place& place) {
  load("counter.toml", kCounter, place.socket());
  return Client(place.socket());
}

}  // namespace

bool eventually(const std::function<bool()>& condition) {
  const auto give_up = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > give_up) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

pid_t spawn(const std::function<int()>& body) {
  const pid_t child = shm::checked(::fork(), "fork");
  if (child != 0) return child;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    ::_exit(body());
  } catch (...) {
    ::_exit(125);
  }
}

int wait_for(pid_t child) {
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

Place::Place() : folder_(fs::temp_directory_path() / "agentgpu-XXXXXX") {
  REQUIRE(::mkdtemp(folder_.data()) != nullptr);
}

Place::~Place() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

bool Place::answers() const {
  agentgpu_client* client = nullptr;
  const int result = agentgpu_connect(socket().c_str(), &client);
  agentgpu_disconnect(client);
  return result == 0;
}

shm::Mapped<const shm::StatusPage> Place::status() const {
  const shm::Descriptor file(::open(shm::status_path(socket()).c_str(), O_RDONLY | O_CLOEXEC));
  return {file, shm::Access::kReadOnly};
}

uint32_t Place::clients() const {
  const auto page = status();
  uint32_t count = 0;
  for (const auto& client : page->clients) count += shm::load(client.attached, std::memory_order_relaxed);
  return count;
}

Daemon::Daemon(const Place& place, std::vector<std::string> flags, Start start) : place_(place) {
  flags.insert(flags.begin(), {AGENTGPUD, "--socket", place.socket()});
  pid_ = spawn([&] {
    std::vector<char*> arguments(flags.size() + 1);
    std::ranges::transform(flags, arguments.begin(), [](std::string& flag) { return flag.data(); });
    const int log = ::open(place.log().c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    ::dup2(shm::checked(log, "open"), STDERR_FILENO);
    if (start == Start::kWithoutIoUring) refuse_io_uring();
    return ::execv(arguments[0], arguments.data());
  });
  if (start == Start::kOnly) return;
  REQUIRE_MESSAGE(eventually([&] { return place.answers(); }), log());
  REQUIRE(eventually([&] { return place.clients() == 0; }));
}

Daemon::~Daemon() {
  if (pid_ != 0) CHECK_MESSAGE(end(SIGTERM) == 0, log());
}

int Daemon::end(int signal) {
  ::kill(pid_, signal);
  return wait_for(std::exchange(pid_, 0));
}

std::string Daemon::log() const { return contents(place_.log()); }

double Daemon::cpu_seconds() const {
  clockid_t clock{};
  timespec time{};
  REQUIRE(::clock_getcpuclockid(pid_, &clock) == 0);
  REQUIRE(::clock_gettime(clock, &time) == 0);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

size_t Daemon::descriptors() const {
  return std::distance(fs::directory_iterator(fmt::format("/proc/{}/fd", pid_)), {});
}

size_t Daemon::ring_mappings() const {
  std::ifstream maps(fmt::format("/proc/{}/maps", pid_));
  size_t count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("agentgpu-rings") != std::string::npos ? 1 : 0;
  return count;
}

Counter::Counter(const Place& place, const std::string& key, int64_t ring_ms)
    : client(connect_with_counter(place)),
      session(session_of(key)),
      add_(client.name("add")),
      one_{{client.name("a"), 1}} {
  client.submit(open(session, client.name("counter"), std::array{Value{client.name("ring_ms"), ring_ms}}));
  REQUIRE(next().status == AGENTGPU_APPLIED);
}

void Counter::step() {
  client.submit(add_one());
  REQUIRE(next().values[0] == ++total);
}

Decision Counter::next() {
  const std::optional<Decision> decision = client.wait(kPatience);
  REQUIRE_MESSAGE(decision.has_value(), "no decision came");
  return decision.value();
}

}  // namespace agentgpu::test

#include "tests/daemon/support/fixture.hpp"

#include <doctest/doctest.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "agentgpu/agentgpu.h"
#include "shm/protocol.hpp"
#include "tests/support/shards.hpp"

namespace agentgpu::test {
namespace {

namespace fs = std::filesystem;

size_t count_entries(const std::string& folder) {
  std::error_code absent;
  return std::distance(fs::directory_iterator(folder, absent), {});
}

}  // namespace

DaemonDir::DaemonDir(Mode mode) : mode_(mode), folder_(fs::temp_directory_path() / "agentgpu-XXXXXX") {
  REQUIRE(::mkdtemp(folder_.data()) != nullptr);
}

DaemonDir::~DaemonDir() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

bool DaemonDir::answers() const {
  agentgpu_client* client = nullptr;
  const int result = agentgpu_connect(socket().c_str(), &client);
  agentgpu_disconnect(client);
  return result == 0;
}

shm::Mapped<const shm::StatusPage> DaemonDir::status() const {
  const shm::Descriptor file(::open(shm::status_path(socket()).c_str(), O_RDONLY | O_CLOEXEC));
  return {file, shm::Access::kReadOnly};
}

bool DaemonDir::shows(const std::function<bool(const shm::StatusPage&)>& condition) const {
  const shm::Descriptor file(::open(shm::status_path(socket()).c_str(), O_RDONLY | O_CLOEXEC));
  return file.get() >= 0 && condition(*shm::Mapped<const shm::StatusPage>(file, shm::Access::kReadOnly));
}

uint32_t DaemonDir::clients() const {
  const auto page = status();
  uint32_t count = 0;
  for (const auto& client : page->clients) count += shown(client.attached);
  return count;
}

size_t DaemonDir::client_locks() const { return count_entries(state_dir() + "/clients"); }

void in_both_modes(const std::function<void(const DaemonDir&)>& test) {
  for (const Mode mode : {Mode::kInMemory, Mode::kDurable}) {
    const DaemonDir dir(mode);
    CAPTURE(dir.is_durable());
    test(dir);
  }
}

void refuse_io_uring() {
  std::array<sock_filter, 4> filter{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                     BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

Daemon::Daemon(const DaemonDir& dir, Launch how) : launch(std::move(how)), dir_(dir) { start(); }

Daemon::~Daemon() {
  if (pid_ == 0) return;
  const int code = end(SIGTERM);
  CHECK_MESSAGE(code == 0, log_tail());
}

void Daemon::start() {
  std::vector<std::string> words{launch.program != nullptr ? launch.program : AGENTGPUD, "--socket",
                                 dir_.socket()};
  if (dir_.is_durable()) words.push_back("--state-dir=" + dir_.state_dir());
  if (dir_.is_durable() && launch.slack_kb > 0)
    words.push_back(fmt::format("--journal-slack-kb={}", launch.slack_kb));
  if (launch.flags.empty() || !launch.flags[0].starts_with("--engine")) words.emplace_back("--engine=cpu");
  const auto names_shards = [](const std::string& flag) { return flag.starts_with("--shards"); };
  if (std::ranges::none_of(launch.flags, names_shards))
    words.push_back(fmt::format("--shards={}", usual_shards()));
  words.insert(words.end(), launch.flags.begin(), launch.flags.end());
  pid_ = spawn([&] {
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    const int log = ::open(dir_.log().c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    ::dup2(shm::checked(log, "open"), STDERR_FILENO);
    if (launch.before_exec) launch.before_exec();
    return ::execv(arguments[0], arguments.data());
  });
  if (!launch.waits) return;
  const bool is_up = eventually([&] { return has_ended(pid_) || listens(); }) && !has_ended(pid_);
  REQUIRE_MESSAGE(is_up, log_tail());
}

// A killed daemon's socket may take connections for a moment more, but not once the page is ours.
bool Daemon::listens() const {
  const shm::Descriptor probe(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_un address = shm::socket_address(dir_.socket());
  return dir_.shows([&](const shm::StatusPage& page) { return page.pid == static_cast<uint32_t>(pid_); }) &&
         ::connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

int Daemon::end(int signal) {
  REQUIRE(pid_ != 0);
  ::kill(pid_, signal);
  return wait_for(std::exchange(pid_, 0));
}

void Daemon::kill(int signal) {
  const int code = end(signal);
  REQUIRE_MESSAGE(code == (signal == SIGKILL ? 128 + SIGKILL : 0), log_tail());
}

void Daemon::restart(int signal) {
  kill(signal);
  start();
}

std::string Daemon::log_tail() const {
  const std::string all = log();
  return all.substr(all.size() - std::min<size_t>(all.size(), 8000));
}

double Daemon::cpu_seconds() const {
  clockid_t clock{};
  timespec time{};
  REQUIRE(::clock_getcpuclockid(pid_, &clock) == 0);
  REQUIRE(::clock_gettime(clock, &time) == 0);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

size_t Daemon::descriptors() const { return count_entries(fmt::format("/proc/{}/fd", pid_)); }

size_t Daemon::mappings(std::string_view name) const {
  std::ifstream maps(fmt::format("/proc/{}/maps", pid_));
  size_t count = 0;
  for (std::string line; std::getline(maps, line);) count += mentions(line, name) ? 1 : 0;
  return count;
}

size_t Daemon::resident_bytes() const {
  size_t all_pages = 0;
  size_t resident_pages = 0;
  std::ifstream(fmt::format("/proc/{}/statm", pid_)) >> all_pages >> resident_pages;
  REQUIRE(resident_pages > 0);
  return resident_pages * ::getpagesize();
}

}  // namespace agentgpu::test

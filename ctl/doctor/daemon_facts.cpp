#include "ctl/doctor/daemon_facts.hpp"

#include <fmt/core.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

#include "agentgpu/agentgpu.hpp"
#include "ctl/monitor/status_page.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::ctl::doctor {
namespace {

// None if the file can't be read.
std::vector<std::string> records_in(const std::string& path, char end = '\n') {
  std::ifstream file(path);
  std::vector<std::string> records;
  for (std::string record; std::getline(file, record, end);) records.push_back(record);
  return records;
}

std::vector<std::string> words_in(const std::string& line) {
  std::istringstream words(line);
  return {std::istream_iterator<std::string>(words), {}};
}

// The words after `label`, on the line that starts with it.
std::vector<std::string> labelled(const std::string& path, std::string_view label) {
  for (const std::string& line : records_in(path)) {
    if (line.starts_with(label)) return words_in(line.substr(label.size()));
  }
  return {};
}

// Unlike the lock file, the kernel's list is open to everyone: "1: POSIX ADVISORY WRITE 42 00:1a:7 0 EOF".
std::optional<pid_t> holder_of(const std::string& lock) {
  struct stat file {};
  if (::stat(lock.c_str(), &file) < 0) return std::nullopt;
  const std::string id = fmt::format("{:02x}:{:02x}:{}", major(file.st_dev), minor(file.st_dev), file.st_ino);
  for (const std::string& line : records_in("/proc/locks")) {
    const std::vector<std::string> words = words_in(line);
    if (words.size() > 5 && words[5] == id && std::stoi(words[4]) > 0) return std::stoi(words[4]);
  }
  return std::nullopt;
}

}  // namespace

DaemonFacts::DaemonFacts(const std::string& chosen_socket)
    : socket(shm::socket_path(chosen_socket)),
      is_default_socket(chosen_socket.empty() && std::getenv("AGENTGPU_SOCKET") == nullptr),
      pid(holder_of(shm::lock_path(socket))) {
  shm::socket_address(socket);  // Refuses an overlong path.
  try {
    status = shm::take_snapshot(*map_status_page(socket));
  } catch (const Error& error) {
    if (error.code() == AGENTGPU_ERROR_VERSION) version_mismatch = error.what();
  } catch (const std::runtime_error&) {
    status.reset();  // It is not this user's to read.
  }
}

std::string DaemonFacts::proc(std::string_view file) const {
  return fmt::format("/proc/{}/{}", pid ? std::to_string(*pid) : "self", file);
}

std::optional<rlimit> DaemonFacts::limit(std::string_view name) const {
  const std::vector<std::string> words = labelled(proc("limits"), name);
  if (words.size() < 2) return std::nullopt;
  const auto number = [](const std::string& word) -> rlim_t {
    return word == "unlimited" ? RLIM_INFINITY : std::stoull(word);
  };
  return rlimit{number(words[0]), number(words[1])};
}

bool DaemonFacts::has_seccomp_filter() const {
  return labelled(proc("status"), "Seccomp:") == std::vector<std::string>{"2"};
}

uint32_t DaemonFacts::cpus() const {
  cpu_set_t all{};
  std::error_code ignored;
  for (const auto& thread : std::filesystem::directory_iterator(proc("task"), ignored)) {
    cpu_set_t own{};
    ::sched_getaffinity(std::stoi(thread.path().filename()), sizeof own, &own);
    CPU_OR(&all, &all, &own);
  }
  return CPU_COUNT(&all);
}

std::string DaemonFacts::seen_from_here(const std::string& path) const {
  std::error_code ignored;
  return pid && std::filesystem::exists(proc("root"), ignored) ? proc("root") + path : path;
}

void DaemonFacts::adopt_cuda_variables() const {
  const std::vector<std::string> variables = records_in(proc("environ"), '\0');
  if (!pid || variables.empty()) return;
  for (const std::string name : {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MPS_PIPE_DIRECTORY"}) {
    ::unsetenv(name.c_str());
    for (const std::string& variable : variables) {
      if (variable.starts_with(name + "=")) ::setenv(name.c_str(), &variable[name.size() + 1], 1);
    }
  }
}

// Connecting would have a socket unit start the daemon. A line is "0000: 02 00 00010000 0001 01 7 /PATH".
bool is_listened_on(const std::string& socket) {
  const std::string tail = " " + std::filesystem::absolute(socket).lexically_normal().native();
  return std::ranges::any_of(records_in("/proc/net/unix"), [&](const std::string& line) {
    return line.ends_with(tail) && words_in(line).at(3) == "00010000";
  });
}

}  // namespace agentgpu::ctl::doctor

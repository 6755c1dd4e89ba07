// Starts and stops a test's own daemon, in a temporary folder.
#pragma once

#include <csignal>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "shm/atomics.hpp"
#include "shm/mapping.hpp"
#include "shm/status.hpp"
#include "tests/daemon/support/process.hpp"

namespace agentgpu::test {

enum class Mode { kInMemory, kDurable };

// For copying a state folder, with the link to its socket as a link.
inline constexpr auto kWholeFolder =
    std::filesystem::copy_options::recursive | std::filesystem::copy_options::copy_symlinks;

// Relaxed: each number of the status page stands alone.
template <typename T>
T shown(const T& word) {
  return shm::load(word, std::memory_order_relaxed);
}

// A folder for a socket, a log and, if durable, a state folder.
class DaemonDir {
 public:
  explicit DaemonDir(Mode mode = Mode::kInMemory);
  DaemonDir(const DaemonDir&) = delete;
  DaemonDir& operator=(const DaemonDir&) = delete;
  ~DaemonDir();

  [[nodiscard]] bool is_durable() const { return mode_ == Mode::kDurable; }
  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] std::string socket() const { return folder_ + "/socket"; }
  [[nodiscard]] std::string log() const { return folder_ + "/log"; }
  [[nodiscard]] std::string state_dir() const { return folder_ + "/state"; }

  [[nodiscard]] bool answers() const;
  [[nodiscard]] shm::Mapped<const shm::StatusPage> status() const;
  // False while there is no status page.
  [[nodiscard]] bool shows(const std::function<bool(const shm::StatusPage&)>& condition) const;
  [[nodiscard]] uint32_t clients() const;
  // The files in the state folder's clients/.
  [[nodiscard]] size_t client_locks() const;

 private:
  Mode mode_;
  std::string folder_;
};

void in_both_modes(const std::function<void(const DaemonDir&)>& test);

// As Docker's default profile does.
void refuse_io_uring();

struct Launch {
  std::vector<std::string> flags = {};  // With "--engine cpu", unless they start with another.
  int slack_kb = 0;                     // Of the journal, if there is one; 0 for the default.
  std::function<void()> before_exec = {};
  bool waits = true;              // Until it listens.
  const char* program = nullptr;  // Instead of agentgpud.
};

class Daemon {
 public:
  explicit Daemon(const DaemonDir& dir, Launch how = {});
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  // Checks that it stops cleanly, which is also when a sanitizer reports.
  ~Daemon();

  // Sends the signal, if not 0, and waits. Returns the exit code, or 128 plus the fatal signal.
  int end(int signal);
  // Checks that it lived until the signal came.
  void kill(int signal = SIGKILL);
  void start();
  void restart(int signal = SIGKILL);

  [[nodiscard]] pid_t pid() const { return pid_; }
  // Of all its lives.
  [[nodiscard]] std::string log() const { return contents_of(dir_.log()); }
  [[nodiscard]] double cpu_seconds() const;
  [[nodiscard]] size_t descriptors() const;
  [[nodiscard]] size_t mappings(std::string_view name = "") const;
  [[nodiscard]] size_t resident_bytes() const;

  Launch launch;

 private:
  [[nodiscard]] bool listens() const;
  [[nodiscard]] std::string log_tail() const;

  const DaemonDir& dir_;
  pid_t pid_ = 0;
};

}  // namespace agentgpu::test

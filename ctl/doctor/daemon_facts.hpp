// What this user can learn of the daemon at a socket. Learning it starts no daemon, and changes nothing.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>

#include "shm/snapshot.hpp"

namespace agentgpu::ctl::doctor {

struct DaemonFacts {
  explicit DaemonFacts(const std::string& chosen_socket);

  [[nodiscard]] bool is_running() const { return pid || status || !version_mismatch.empty(); }
  [[nodiscard]] bool is_on_gpu() const {
    return status && status->engine == "cuda" && (!status->cluster || status->cluster->is_leader);
  }

  // These are the daemon's if its process is in sight, and otherwise this one's.
  [[nodiscard]] std::string_view whose() const { return pid ? "the daemon" : "this shell"; }
  [[nodiscard]] std::optional<rlimit> limit(std::string_view name) const;  // As in /proc/PID/limits.
  [[nodiscard]] bool has_seccomp_filter() const;
  [[nodiscard]] uint32_t cpus() const;  // That any of its threads may run on.
  // A path of the daemon's, which may have mounts of its own.
  [[nodiscard]] std::string seen_from_here(const std::string& path) const;
  // Gives this process the daemon's choice of GPU and of MPS, if that may be read.
  void adopt_cuda_variables() const;

  std::string socket;
  bool is_default_socket;
  bool is_of_folder = false;            // Such a daemon runs only while something uses the folder.
  std::optional<pid_t> pid;             // In this process's namespace.
  std::optional<shm::Snapshot> status;  // Only for the daemon's user and root.
  std::string version_mismatch;

 private:
  [[nodiscard]] std::string proc(std::string_view file) const;
};

// By any process, such as systemd for a socket unit.
bool is_listened_on(const std::string& socket);

}  // namespace agentgpu::ctl::doctor

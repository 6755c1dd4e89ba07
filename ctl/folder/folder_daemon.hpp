// Runs a folder's daemon if nobody else does, in turns with the Python programs that use the folder.
//
// Whoever gets `daemon.lock` starts the daemon, and hands it the lock.
#pragma once

#include <optional>
#include <string>

#include "ctl/folder/folder.hpp"
#include "ctl/harness/process.hpp"
#include "shm/descriptor.hpp"

namespace agentgpu::ctl {

class Host {
 public:
  explicit Host(Folder& folder) : folder_(folder) {}
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  // Stops its daemon. So does the end of this process, whatever the cause.
  ~Host();

  // Returns the socket once a daemon listens: ours, or another's.
  std::string await_daemon();
  [[nodiscard]] bool runs_daemon() const { return daemon_.has_value(); }

 private:
  void launch_if_due();
  [[nodiscard]] std::string last_words() const;

  Folder& folder_;
  shm::Descriptor log_;
  shm::Descriptor lifeline_;  // The daemon's standard input.
  std::optional<stage::Child> daemon_;
};

}  // namespace agentgpu::ctl

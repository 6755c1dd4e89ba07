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

class FolderDaemon {
 public:
  explicit FolderDaemon(Folder& folder) : folder_(folder) {}
  FolderDaemon(const FolderDaemon&) = delete;
  FolderDaemon& operator=(const FolderDaemon&) = delete;
  // Stops its daemon. So does the end of this process, whatever the cause.
  ~FolderDaemon();

  // Returns the socket once a daemon listens: ours, or another's.
  std::string await_socket();
  [[nodiscard]] bool is_ours() const { return process_.has_value(); }

 private:
  void launch_if_due();
  [[nodiscard]] std::string log_text() const;

  Folder& folder_;
  shm::Descriptor log_;
  shm::Descriptor stdin_pipe_;  // The daemon's standard input.
  std::optional<harness::Child> process_;
};

}  // namespace agentgpu::ctl

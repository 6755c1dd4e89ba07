// The lock files that tell which clients of this machine are still alive.
//
// A connection ends with the daemon, and a PID can be reused. So each client holds the lock of a file, which
// the kernel drops when the client ends, whether or not a daemon is running.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "shm/descriptor.hpp"

namespace agentgpu::daemon {

class ClientLocks {
 public:
  struct Lock {
    uint64_t client_id = 0;
    shm::Descriptor file;
  };

  explicit ClientLocks(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void make_folder() const;
  [[nodiscard]] bool has_other_files() const;
  [[nodiscard]] std::vector<uint64_t> list() const;

  // The id is random, so that nobody can come back as another.
  [[nodiscard]] Lock create() const;
  void remove(uint64_t client_id) const;
  [[nodiscard]] bool is_held(uint64_t client_id) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(uint64_t client_id) const;

  std::filesystem::path folder_;
};

}  // namespace agentgpu::daemon

// Claims the socket's path with a lock file, and listens there.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "daemon/service/service_manager.hpp"
#include "shm/descriptor.hpp"

namespace boost::interprocess {
class file_lock;  // NOLINT(readability-identifier-naming)
}

namespace agentgpu::daemon {

// The kernel drops the lock when its holder dies, so whoever gets the lock knows that a socket at the path is
// stale.
class Endpoint {
 public:
  // Throws if another daemon, or anything else, is using the path.
  explicit Endpoint(std::string path);
  // The socket stays the service manager's. Between two daemons, clients wait in its backlog.
  explicit Endpoint(const service_manager::Socket& inherited);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint();

  // An inherited socket keeps the mode that it has.
  [[nodiscard]] shm::Descriptor listen(uint32_t mode) const;

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  void lock();
  [[nodiscard]] shm::Descriptor adopt() const;
  void remove_stale_socket() const;

  std::string path_;
  int inherited_ = -1;
  std::unique_ptr<boost::interprocess::file_lock> lock_;
};

}  // namespace agentgpu::daemon

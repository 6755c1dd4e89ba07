#include "ctl/monitor/status_page.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <cerrno>
#include <thread>

#include "agentgpu/agentgpu.hpp"
#include "shm/ledger.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::ctl {
namespace {

// Holds no descriptor if there is no such file.
shm::Descriptor open_to_read(const std::string& path) {
  const int fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0 && (errno == ENOENT || errno == ENOTDIR)) return {};
  if (fd < 0 && errno == EACCES) {
    throw StatusForbidden(fmt::format(
        "{}: permission denied. The status covers every namespace, so only the daemon's user and root may "
        "read it; the commands `sessions`, `clients`, `queues` and `programs` list yours",
        path));
  }
  return shm::Descriptor(shm::checked(fd, path));
}

// Only asks. Taking the lock, however briefly, could turn away a daemon that is starting.
bool is_locked(const std::string& path) {
  const shm::Descriptor file = open_to_read(path);
  if (file.get() < 0) return false;
  struct flock lock {};
  lock.l_type = F_RDLCK;
  shm::checked(fcntl(file.get(), F_OFD_GETLK, &lock), path);
  return lock.l_type != F_UNLCK;
}

}  // namespace

shm::Mapped<const shm::StatusPage> map_status_page(const std::string& socket) {
  if (!is_locked(shm::lock_path(socket))) {
    throw Error(AGENTGPU_ERROR_NO_DAEMON, fmt::format("no daemon is running at {}", socket));
  }
  const shm::Descriptor file = open_to_read(shm::status_path(socket));
  if (file.get() < 0) {
    throw Error(AGENTGPU_ERROR_NO_DAEMON, fmt::format("the daemon at {} is starting or stopping", socket));
  }
  // By itself, since another version's page may be shorter.
  const uint32_t version = *shm::Mapped<const uint32_t>(file, shm::Access::kReadOnly);
  if (version != shm::kStatusVersion) {
    throw Error(AGENTGPU_ERROR_VERSION,
                fmt::format("the daemon's status page has version {} and this agentgpuctl reads version {}",
                            version, shm::kStatusVersion));
  }
  return {file, shm::Access::kReadOnly};
}

bool is_in_cluster(const std::string& chosen_socket) try {
  return map_status_page(shm::socket_path(chosen_socket))->cluster.url.front() != 0;
} catch (const std::runtime_error&) {
  return false;
}

std::optional<shm::Ledger::Entries> ledger_of(const shm::StatusPage& page) {
  for (int tries = 0; tries < 100; ++tries) {
    if (const auto entries = shm::read_ledger(page.counters.ledger)) return entries;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return std::nullopt;
}

}  // namespace agentgpu::ctl

#include "daemon/monitoring/status_file.hpp"

#include <fcntl.h>

#include <filesystem>

#include "shm/status.hpp"

namespace agentgpu::daemon {
namespace {

std::string draft_of(const std::string& path) { return path + ".new"; }

}  // namespace

shm::Descriptor draft_status_file(const std::string& path) {
  const std::string draft = draft_of(path);
  std::filesystem::remove(draft);
  shm::Descriptor file(shm::checked(::open(draft.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600),
                                    "cannot create " + draft));
  // Allocate the blocks now, or a full disk would later turn a store into SIGBUS.
  if (const int error = ::posix_fallocate(file.get(), 0, sizeof(shm::StatusPage)))
    throw std::system_error(error, std::generic_category(), "cannot create " + draft);
  return file;
}

void publish_status_file(const std::string& path) { std::filesystem::rename(draft_of(path), path); }

}  // namespace agentgpu::daemon

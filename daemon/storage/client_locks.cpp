#include "daemon/storage/client_locks.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>

#include <algorithm>
#include <random>

namespace agentgpu::daemon {
namespace {

bool is_lock_file(const std::filesystem::directory_entry& entry) {
  const std::string name = entry.path().filename();
  return name.size() == 16 && name.find_first_not_of("0123456789abcdef") == std::string::npos &&
         entry.is_regular_file() && entry.file_size() == 0;
}

}  // namespace

void ClientLocks::make_folder() const {
  std::filesystem::create_directory(folder_);
  std::filesystem::permissions(folder_, std::filesystem::perms::owner_all);  // The names are the ids.
}

bool ClientLocks::has_other_files() const {
  return !std::all_of(std::filesystem::directory_iterator(folder_), {}, is_lock_file);
}

std::vector<uint64_t> ClientLocks::list() const {
  std::vector<uint64_t> ids;
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
    if (is_lock_file(entry)) ids.push_back(std::stoull(entry.path().filename(), nullptr, 16));
  }
  return ids;
}

ClientLocks::Lock ClientLocks::create() const {
  std::random_device entropy;
  const uint64_t id = std::uniform_int_distribution<uint64_t>(1)(entropy);
  const std::string what = "cannot create a file in " + folder_.string();
  shm::Descriptor lock(
      shm::checked(::open(path_of(id).c_str(), O_RDONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0400), what));
  shm::checked(::flock(lock.get(), LOCK_SH | LOCK_NB), what);
  return {id, std::move(lock)};
}

void ClientLocks::remove(uint64_t client_id) const { ::unlink(path_of(client_id).c_str()); }

// If the file can't be opened, as when descriptors have run out, the client counts as alive.
bool ClientLocks::is_held(uint64_t client_id) const {
  const shm::Descriptor lock(::open(path_of(client_id).c_str(), O_RDONLY | O_CLOEXEC));
  return lock.get() < 0 ? errno != ENOENT : ::flock(lock.get(), LOCK_EX | LOCK_NB) < 0;
}

std::filesystem::path ClientLocks::path_of(uint64_t client_id) const {
  return folder_ / fmt::format("{:016x}", client_id);
}

}  // namespace agentgpu::daemon

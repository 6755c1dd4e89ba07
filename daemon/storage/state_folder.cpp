#include "daemon/storage/state_folder.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <random>
#include <set>

#include "journal/copy.hpp"
#include "journal/format.hpp"
#include "store/layout.hpp"

namespace agentgpu::daemon {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLocksFolder = "clients";

bool is_lock_file(const fs::directory_entry& entry) {
  const std::string name = entry.path().filename();
  return name.size() == 16 && name.find_first_not_of("0123456789abcdef") == std::string::npos &&
         entry.is_regular_file() && entry.file_size() == 0;
}

// A folder that can't be opened is a mistake in the flags, not a failure of the disk.
std::unique_ptr<journal::Disk> own(const std::string& path) try {
  return journal::open_folder(path, journal::Use::kOwn);
} catch (const journal::DiskError& error) {
  throw std::runtime_error(error.what());
}

shm::StoreInfo identify(const std::string& path) {
  struct stat status {};
  shm::checked(::stat(path.c_str(), &status), "cannot find " + path);
  return {status.st_dev, status.st_ino};
}

}  // namespace

StateFolder::StateFolder(const std::string& path)
    : disk_(own(path)), path_(fs::absolute(path)), info_(identify(path)) {
  journal::refuse_unfinished_copy(*disk_);
  store::flatten(*disk_);
  const std::vector<std::string> names = disk_->list();
  const bool has_locks = std::ranges::count(names, kLocksFolder) > 0;
  if (has_locks && !std::all_of(fs::directory_iterator(path_ / kLocksFolder), {}, is_lock_file)) {
    throw std::runtime_error(fmt::format(
        "{}/{} holds files that are not agentgpud's; give it a folder of its own", path, kLocksFolder));
  }
  // Starting anew would hide that sessions are missing.
  if (std::ranges::any_of(names,
                          [](const std::string& name) { return journal::generation_of(name).has_value(); }))
    return;
  if (has_locks) {
    throw std::runtime_error(fmt::format(
        "{} has lost its journal; restore a backup, or see `agentgpuctl journal salvage --help`", path));
  }
}

shm::Descriptor StateFolder::open_to_read(const std::string& name) const {
  return shm::Descriptor(
      shm::checked(::open((path_ / name).c_str(), O_RDONLY | O_CLOEXEC), "cannot open " + name));
}

void StateFolder::expect(const std::vector<core::Runtime::Away>& away) {
  std::set<fs::path> wanted;
  for (const auto& [id, port] : away) {
    away_[id] = port;
    wanted.insert(lock_path(id));
  }
  fs::create_directory(path_ / kLocksFolder);
  fs::permissions(path_ / kLocksFolder, fs::perms::owner_all);  // The names are the ids.
  for (const fs::directory_entry& lock : fs::directory_iterator(path_ / kLocksFolder)) {
    if (!wanted.contains(lock.path())) ::unlink(lock.path().c_str());
  }
}

std::vector<core::Runtime::Away> StateFolder::collect_ended() {
  std::vector<core::Runtime::Away> ended;
  std::erase_if(away_, [&](const auto& client) {
    if (is_held(client.first)) return false;
    remove_lock(client.first);
    ended.push_back({client.first, client.second});
    return true;
  });
  return ended;
}

StateFolder::ClientLock StateFolder::create_lock() const {
  std::random_device entropy;
  const uint64_t id = std::uniform_int_distribution<uint64_t>(1)(entropy);
  const std::string what = "cannot create a file in " + (path_ / kLocksFolder).string();
  shm::Descriptor lock(
      shm::checked(::open(lock_path(id).c_str(), O_RDONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0400), what));
  shm::checked(::flock(lock.get(), LOCK_SH | LOCK_NB), what);
  return {id, std::move(lock)};
}

void StateFolder::remove_lock(uint64_t client_id) const { ::unlink(lock_path(client_id).c_str()); }

fs::path StateFolder::lock_path(uint64_t client_id) const {
  return path_ / kLocksFolder / fmt::format("{:016x}", client_id);
}

// If the file can't be opened, as when descriptors have run out, the client counts as alive.
bool StateFolder::is_held(uint64_t client_id) const {
  const shm::Descriptor lock(::open(lock_path(client_id).c_str(), O_RDONLY | O_CLOEXEC));
  return lock.get() < 0 ? errno != ENOENT : ::flock(lock.get(), LOCK_EX | LOCK_NB) < 0;
}

}  // namespace agentgpu::daemon

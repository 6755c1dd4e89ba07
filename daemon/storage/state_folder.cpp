#include "daemon/storage/state_folder.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>

#include "journal/copy.hpp"
#include "journal/format.hpp"
#include "store/layout.hpp"

namespace agentgpu::daemon {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLocksFolder = "clients";

// A folder that can't be opened is a mistake in the flags, not a failure of the disk.
std::unique_ptr<journal::Disk> own(const std::string& path) try {
  return journal::open_folder(path, journal::Use::kOwn);
} catch (const journal::DiskError& error) {
  throw std::runtime_error(error.what());
}

shm::StoreInfo identify(const std::string& path) {
  struct stat status {};
  shm::checked(::stat(path.c_str(), &status), "cannot find " + path);
  return {status.st_dev, status.st_ino, 0};
}

}  // namespace

StateFolder::StateFolder(const std::string& path)
    : disk_(own(path)), path_(fs::absolute(path)), info_(identify(path)), locks_(path_ / kLocksFolder) {
  journal::refuse_unfinished_copy(*disk_);
  store::flatten(*disk_);
  const std::vector<std::string> names = disk_->list();
  const bool has_locks = std::ranges::count(names, kLocksFolder) > 0;
  if (has_locks && locks_.has_other_files()) {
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
  for (const auto& [id, port] : away) away_[id] = port;
  locks_.make_folder();
  for (const uint64_t id : locks_.list()) {
    if (!away_.contains(id)) locks_.remove(id);
  }
}

std::vector<core::Runtime::Away> StateFolder::collect_ended() {
  std::vector<core::Runtime::Away> ended;
  std::erase_if(away_, [&](const auto& client) {
    if (locks_.is_held(client.first)) return false;
    locks_.remove(client.first);
    ended.push_back({client.first, client.second});
    return true;
  });
  return ended;
}

}  // namespace agentgpu::daemon

#include "daemon/state_folder.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>

#include <random>
#include <set>

namespace agentgpu::daemon {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPasses = "clients";

}  // namespace

StateFolder::StateFolder(const std::string& path)
    : disk_(journal::open_folder(path, journal::Use::kOwn)), path_(fs::absolute(path)) {}

shm::Descriptor StateFolder::open_to_read(const std::string& name) const {
  return shm::Descriptor(
      shm::checked(::open((path_ / name).c_str(), O_RDONLY | O_CLOEXEC), "cannot open " + name));
}

void StateFolder::expect(const std::vector<core::Runtime::Away>& away) {
  std::set<fs::path> wanted;
  for (const auto& [id, port] : away) {
    away_[id] = port;
    wanted.insert(pass_path(id));
  }
  fs::create_directory(path_ / kPasses);
  fs::permissions(path_ / kPasses, fs::perms::owner_all);  // The names are the ids.
  for (const fs::directory_entry& pass : fs::directory_iterator(path_ / kPasses)) {
    if (!wanted.contains(pass.path())) ::unlink(pass.path().c_str());
  }
}

std::vector<uint32_t> StateFolder::roll_call() {
  std::vector<uint32_t> ended;
  std::erase_if(away_, [&](const auto& client) {
    if (is_held(client.first)) return false;
    revoke_pass(client.first);
    ended.push_back(client.second);
    return true;
  });
  return ended;
}

StateFolder::Pass StateFolder::issue_pass() const {
  std::random_device entropy;
  const uint64_t id = std::uniform_int_distribution<uint64_t>(1)(entropy);
  const std::string what = "cannot create a file in " + (path_ / kPasses).string();
  shm::Descriptor lock(
      shm::checked(::open(pass_path(id).c_str(), O_RDONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0400), what));
  shm::checked(::flock(lock.get(), LOCK_SH | LOCK_NB), what);
  return {id, std::move(lock)};
}

void StateFolder::revoke_pass(uint64_t client_id) const { ::unlink(pass_path(client_id).c_str()); }

fs::path StateFolder::pass_path(uint64_t client_id) const {
  return path_ / kPasses / fmt::format("{:016x}", client_id);
}

// In doubt, as when descriptors have run out, the client lives.
bool StateFolder::is_held(uint64_t client_id) const {
  const shm::Descriptor pass(::open(pass_path(client_id).c_str(), O_RDONLY | O_CLOEXEC));
  return pass.get() < 0 ? errno != ENOENT : ::flock(pass.get(), LOCK_EX | LOCK_NB) < 0;
}

}  // namespace agentgpu::daemon

#include "ctl/folder/user.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <filesystem>
#include <functional>

#include "program/suggest.hpp"
#include "shm/descriptor.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::ctl {
namespace {

namespace fs = std::filesystem;

gid_t group_of(uid_t user) {
  const passwd* const entry = ::getpwuid(user);
  return entry != nullptr ? entry->pw_gid : user;
}

void switch_to(uid_t user, const std::function<int()>& set_groups) {
  if (user == ::geteuid()) return;
  if (::geteuid() != 0) throw std::runtime_error("only root can act as another user");
  const std::string what = fmt::format("cannot act as the user {}", user);
  shm::checked(set_groups(), what);
  shm::checked(::setgid(group_of(user)), what);
  shm::checked(::setuid(user), what);
}

}  // namespace

uid_t uid_of(const std::string& user) {
  const std::string_view digits = std::string_view(user).substr(user.starts_with("uid:") ? 4 : 0);
  uid_t uid = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), uid);
  if (error == std::errc{} && end == digits.end() && uid != static_cast<uid_t>(-1)) return uid;
  if (const passwd* const entry = ::getpwnam(user.c_str())) return entry->pw_uid;
  throw std::runtime_error(fmt::format("there is no user {}", program::quote(user)));
}

void become(const std::string& user, Options& options) {
  switch_to(uid_of(user), [&options] {
    options.socket = shm::socket_path(options.socket);
    // A service's user may have the socket's group from its unit alone.
    struct stat socket {};
    const bool has_socket = ::stat(options.socket.c_str(), &socket) == 0 && socket.st_gid != 0;
    return ::setgroups(has_socket ? 1 : 0, &socket.st_gid);
  });
}

void become_fully(uid_t user) {
  switch_to(user, [user] {
    const passwd* const entry = ::getpwuid(user);
    return entry != nullptr ? ::initgroups(entry->pw_name, entry->pw_gid) : ::setgroups(0, nullptr);
  });
}

void make_folder_for(uid_t user, const std::string& path) {
  if (::geteuid() != 0 || user == 0 || path.empty()) return;
  fs::path folder = fs::absolute(path);
  if (!folder.has_filename()) folder = folder.parent_path();
  fs::create_directories(folder.parent_path());
  ::mkdir(folder.c_str(), 0700);
  // By descriptor, since that user may be able to put a link in its place.
  const shm::Descriptor made(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (made.get() >= 0 && fs::is_empty(fmt::format("/proc/self/fd/{}", made.get())))
    shm::checked(::fchown(made.get(), user, group_of(user)), "cannot hand over " + path);
}

}  // namespace agentgpu::ctl

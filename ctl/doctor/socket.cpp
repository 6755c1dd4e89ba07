// Whether this user can connect, and who else can.
#include <fmt/core.h>
#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "ctl/doctor/checks.hpp"

namespace agentgpu::ctl::doctor {
namespace {

using enum Grade;

constexpr const char* kSystemSocket = "/run/agentgpu/agentgpu.sock";

std::string user_name(uid_t id) {
  const passwd* const user = ::getpwuid(id);
  return user != nullptr ? user->pw_name : std::to_string(id);
}

std::string group_name(gid_t id) {
  const group* const entry = ::getgrgid(id);
  return entry != nullptr ? entry->gr_name : std::to_string(id);
}

// In the system's records, which a process reads only as its user logs in.
bool is_listed_in(gid_t id, const std::string& user) {
  const group* const entry = ::getgrgid(id);
  for (char** member = entry != nullptr ? entry->gr_mem : nullptr; member != nullptr && *member != nullptr;
       ++member) {
    if (user == *member) return true;
  }
  return false;
}

// Whether the process has the file's group though its user is no member, as from a unit or from --user.
bool has_borrowed_group(const struct stat& file) {
  const uid_t user = ::getuid();
  return user != 0 && user != file.st_uid && ::getgid() != file.st_gid &&
         !is_listed_in(file.st_gid, user_name(user));
}

std::string rights_of(const std::string& path, const struct stat& file) {
  return fmt::format("{} has mode {:03o} and belongs to {}:{}", path, file.st_mode & 0777,
                     user_name(file.st_uid), group_name(file.st_gid));
}

// `group_bit` is what the file's group would need.
Finding access_denied(const std::string& path, const struct stat& file, mode_t group_bit) {
  const std::string user = user_name(::getuid());
  const std::string group = group_name(file.st_gid);
  std::string advice = fmt::format("as root, run `usermod -aG {} {}`, and then log in again", group, user);
  if ((file.st_mode & group_bit) == 0 || file.st_gid == 0) {
    advice =
        S_ISDIR(file.st_mode)
            ? "let the clients' group enter that folder, or put the socket in another"
            : "give it a group of clients and mode 660: SocketGroup= and SocketMode= in the socket unit, or "
              "the daemon's own group and socket_mode";
  } else if (is_listed_in(file.st_gid, user)) {
    advice = fmt::format("log in again: {} joined {} after this shell began", user, group);
  }
  return {"socket", kProblem, fmt::format("{} may not connect: {}", user, rights_of(path, file)), advice};
}

Finding unreachable(const DaemonFacts& facts, int error) {
  struct stat file {};
  std::filesystem::path folder = std::filesystem::absolute(facts.socket).parent_path();
  while (::stat(folder.c_str(), &file) < 0 && folder.has_relative_path()) folder = folder.parent_path();
  if (error == EACCES) return access_denied(folder, file, S_IXGRP);
  if (error != ENOENT) {
    return {"socket", kProblem, fmt::format("{}: {}", facts.socket, std::generic_category().message(error)),
            "choose another path with --socket or AGENTGPU_SOCKET"};
  }
  if (facts.is_running()) {
    return {"socket", kProblem, facts.socket + " is missing, so no new client can reach the daemon",
            "unless the daemon is still starting, restart it, and its socket unit if it has one"};
  }
  if (facts.is_default_socket && ::access(kSystemSocket, F_OK) == 0) {
    return {"socket", kWarning, fmt::format("there is none at {}, but the system has one", facts.socket),
            fmt::format("export AGENTGPU_SOCKET={}", kSystemSocket)};
  }
  if (::access(folder.c_str(), W_OK) < 0) {
    return {"socket", kWarning,
            fmt::format("there is none, and this user may not write in {}", folder.native()),
            "start the system's service, or choose another path with --socket or AGENTGPU_SOCKET"};
  }
  return {"socket", kOk, "a daemon could create " + facts.socket};
}

Finding socket_access(const DaemonFacts& facts) {
  const std::string& path = facts.socket;
  struct stat file {};
  if (::stat(path.c_str(), &file) < 0) return unreachable(facts, errno);
  if (!S_ISSOCK(file.st_mode))
    return {"socket", kProblem, path + " is not a socket", "remove it, or choose another path with --socket"};
  if (::access(path.c_str(), W_OK) < 0) return access_denied(path, file, S_IWGRP);
  if ((file.st_mode & S_IWOTH) != 0) {
    return {"socket", kNote, rights_of(path, file) + ", so every user may connect",
            "each gets a namespace and its quotas; to let in only a group, use mode 660"};
  }
  if (has_borrowed_group(file)) {
    return {"socket", kNote,
            rights_of(path, file) + "; this process has that group, but its user is no member",
            "give each client the group too, with `usermod -aG` or SupplementaryGroups= in its unit"};
  }
  return {"socket", kOk, rights_of(path, file)};
}

}  // namespace

Findings check_socket(const DaemonFacts& facts, const DoctorOptions& /*options*/) {
  Findings findings{socket_access(facts)};
  const std::string folder = std::filesystem::absolute(facts.socket).parent_path();
  if (struct stat file{};
      ::stat(folder.c_str(), &file) == 0 && (file.st_mode & (S_IWOTH | S_ISVTX)) == S_IWOTH) {
    findings.push_back({"socket", kWarning,
                        rights_of(folder, file) + ", so any user could replace the socket",
                        "take that right away, with `chmod o-w`"});
  }
  return findings;
}

}  // namespace agentgpu::ctl::doctor

#include "daemon/socket/users.hpp"

#include <fmt/core.h>
#include <pwd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <sstream>
#include <stdexcept>

#include "program/suggest.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::daemon {
namespace {

uid_t uid_of(const std::string& user) {
  uid_t number = 0;
  const auto [end, error] = std::from_chars(user.data(), user.data() + user.size(), number);
  if (error == std::errc{} && end == user.data() + user.size()) return number;
  const passwd* const entry = ::getpwnam(user.c_str());  // No other thread runs yet.
  if (entry == nullptr) throw std::invalid_argument(fmt::format("there is no user {}", program::quote(user)));
  return entry->pw_uid;
}

bool is_plain(const std::string& name) {
  const auto is_allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
  return !name.empty() && name.size() <= limits::kNameBytes && std::ranges::all_of(name, is_allowed);
}

}  // namespace

void Users::share(const std::string& rule) {
  const std::string name = rule.substr(0, rule.find('='));
  if (!is_plain(name) || name.size() + 1 >= rule.size()) {
    throw std::invalid_argument(
        fmt::format("{} is not NAME=USER,USER with a NAME of up to {} letters, digits, _ and -",
                    program::quote(rule), limits::kNameBytes));
  }
  const std::string space = fmt::format("shared:{}", name);
  std::istringstream members(rule.substr(name.size() + 1));
  for (std::string user; std::getline(members, user, ',');) {
    if (shared_.try_emplace(uid_of(user), space).first->second == space) continue;
    throw std::invalid_argument(fmt::format("the user {} is in two namespaces", program::quote(user)));
  }
}

void Users::join_cluster(const std::string& name) {
  if (!is_plain(name)) {
    throw std::invalid_argument(fmt::format("{} is not a name of up to {} letters, digits, _ and -",
                                            program::quote(name), limits::kNameBytes));
  }
  const std::string own = shared_.try_emplace(::geteuid(), "shared:" + name).first->second;
  shared_.try_emplace(0, own);
  is_in_cluster_ = true;
}

std::optional<Caller> Users::identify(int socket) const {
  const auto refuse = [socket](shm::Refusal refusal, std::string_view cause) {
    shm::send_message(socket, {.kind = shm::MessageKind::kRefused, .refusal = refusal}, cause);
    return std::nullopt;
  };
  ucred other{};
  if (socklen_t size = sizeof other; ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &other, &size) < 0)
    return refuse(shm::Refusal::kSystem, "cannot identify you");
  Caller caller{space_of(other.uid), static_cast<uint32_t>(other.pid), other.uid,
                other.uid == 0 || other.uid == ::geteuid()};
  if (!caller.space.empty()) return caller;
  return refuse(
      shm::Refusal::kInvalid,
      fmt::format("the user {} has no namespace in this cluster; give it one with --share", other.uid));
}

std::string Users::space_of(uid_t user) const {
  const auto found = shared_.find(user);
  return found != shared_.end() ? found->second : is_in_cluster_ ? "" : fmt::format("uid:{}", user);
}

// In a cluster, a namespace that no rule names is that of another machine's own user.
uint32_t Users::parts_of(const std::string& space) const {
  const auto has_it = [&space](const auto& entry) { return entry.second == space; };
  return space == space_of(::geteuid()) || (is_in_cluster_ && std::ranges::none_of(shared_, has_it))
             ? 1
             : kGuestParts;
}

program::Quota Users::quota_of(const std::string& space, uint32_t sessions_max) const {
  const uint32_t parts = parts_of(space);
  // With no quota, a full table should say that it is full.
  const uint32_t sessions = parts == 1 ? UINT32_MAX : std::max(sessions_max / parts, 1U);
  return {.sessions = sessions_quota.value_or(sessions),
          .clients = clients_quota.value_or(limits::kClients / parts),
          .programs = programs_quota.value_or(limits::kVersions / parts),
          .parts = parts};
}

int64_t Users::store_bytes_max(const std::string& space) const {
  if (!store_mb_quota && parts_of(space) == 1) return INT64_MAX;
  return int64_t{store_mb_quota.value_or(kGuestStoreMb)} << 20;
}

}  // namespace agentgpu::daemon

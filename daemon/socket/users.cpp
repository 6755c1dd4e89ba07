#include "daemon/socket/users.hpp"

#include <fmt/core.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <sstream>
#include <stdexcept>

#include "program/suggest.hpp"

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

std::string Users::space_of(uid_t user) const {
  const auto found = shared_.find(user);
  return found != shared_.end() ? found->second : fmt::format("uid:{}", user);
}

uint32_t Users::parts_of(const std::string& space) const {
  return space == space_of(::geteuid()) ? 1 : kGuestParts;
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

int64_t Users::store_bytes_max(uid_t user) const {
  if (!store_mb_quota && parts_of(user) == 1) return INT64_MAX;
  return int64_t{store_mb_quota.value_or(kGuestStoreMb)} << 20;
}

bool Users::is_operator(uid_t user) { return user == 0 || user == ::geteuid(); }

}  // namespace agentgpu::daemon

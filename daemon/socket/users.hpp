// Maps users to namespaces, and namespaces to their quotas.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "program/library.hpp"

namespace agentgpu::daemon {

class Users {
 public:
  // Where no quota is given, a namespace other than the daemon's own gets one part in this many.
  static constexpr uint32_t kGuestParts = 4;
  static constexpr uint32_t kGuestStoreMb = 4096;

  // Takes "NAME=USER,USER". Throws std::invalid_argument with the cause.
  void share(const std::string& rule);

  [[nodiscard]] std::string space_of(uid_t user) const;
  [[nodiscard]] program::Quota quota_of(const std::string& space, uint32_t sessions_max) const;
  [[nodiscard]] int64_t store_bytes_max(uid_t user) const;
  [[nodiscard]] uint32_t parts_of(uid_t user) const { return parts_of(space_of(user)); }
  static bool is_operator(uid_t user);

  std::optional<uint32_t> sessions_quota;
  std::optional<uint32_t> clients_quota;
  std::optional<uint32_t> programs_quota;
  std::optional<uint32_t> store_mb_quota;

 private:
  [[nodiscard]] uint32_t parts_of(const std::string& space) const;

  std::map<uid_t, std::string> shared_;
};

}  // namespace agentgpu::daemon

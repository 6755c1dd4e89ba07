// Maps users to namespaces, and namespaces to their quotas.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "program/library.hpp"

namespace agentgpu::daemon {

// Who has connected: to this daemon's socket or, in a cluster, to any machine's.
struct Caller {
  std::string space;
  uint32_t pid = 0;
  uint32_t uid = 0;
  bool is_operator = false;
  uint64_t new_client_id = 0;  // If its own machine has chosen that.
};

class Users {
 public:
  // Where no quota is given, a namespace other than the daemon's own gets one part in this many.
  static constexpr uint32_t kGuestParts = 4;
  static constexpr uint32_t kGuestStoreMb = 4096;

  // Takes "NAME=USER,USER". Throws std::invalid_argument with the cause.
  void share(const std::string& rule);

  // A uid means nothing on another machine, so each user then needs a name. The daemon's own and root get
  // this one, unless a rule gives them another. Throws std::invalid_argument.
  void join_cluster(const std::string& name);

  // Who is at the other end. If that user has no namespace, it sends a refusal and returns none.
  [[nodiscard]] std::optional<Caller> identify(int socket) const;
  [[nodiscard]] program::Quota quota_of(const std::string& space, uint32_t sessions_max) const;
  [[nodiscard]] int64_t store_bytes_max(const std::string& space) const;
  [[nodiscard]] uint32_t parts_of(const std::string& space) const;

  std::optional<uint32_t> sessions_quota;
  std::optional<uint32_t> clients_quota;
  std::optional<uint32_t> programs_quota;
  std::optional<uint32_t> store_mb_quota;

 private:
  [[nodiscard]] std::string space_of(uid_t user) const;

  std::map<uid_t, std::string> shared_;
  bool is_in_cluster_ = false;
};

}  // namespace agentgpu::daemon

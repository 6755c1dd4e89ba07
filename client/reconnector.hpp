// Reconnects to a durable daemon that has gone: it retries with backoff, and reports when the time is up.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "client/handshake.hpp"

namespace agentgpu::client {

// How long to wait for a durable daemon to return. A cluster's may itself be waiting for its database.
struct ReconnectTimeout {
  int64_t alone_ns;
  int64_t in_cluster_ns;

  [[nodiscard]] int64_t ns(bool is_in_cluster) const { return is_in_cluster ? in_cluster_ns : alone_ns; }
};

// From $AGENTGPU_RECONNECT_MS. Throws std::invalid_argument if that can't be used.
ReconnectTimeout reconnect_timeout();

class Reconnector {
 public:
  Reconnector(std::string socket, uint64_t client_id, int64_t reconnect_ns);

  // Makes an attempt if one is due, and waits only briefly for a reply. Returns the grant once it is
  // attached. Throws an `Error`: NO_DAEMON once the time is up, and any other code if the client can never
  // come back.
  std::optional<Grant> advance();

  // The same, but tries at once and, if something listens, waits for it as a new client would.
  std::optional<Grant> try_now();

  // `advance` has something to do once this descriptor, unless it is -1, is readable or this time has come.
  [[nodiscard]] int fd() const { return handshake_ ? handshake_->fd() : -1; }
  [[nodiscard]] int64_t due_ns() const;

 private:
  static constexpr int64_t kBackoffNsMin = 1'000'000;

  std::optional<Grant> attempt(int64_t wait_ns);
  void note_failure(const char* cause);
  [[nodiscard]] int64_t overdue_ns() const;

  std::string socket_;
  uint64_t client_id_;
  int64_t reconnect_ns_;
  int64_t began_ns_;

  // Never abandoned, however slow: a daemon that has just attached us would take a hang-up as our departure.
  std::optional<Handshake> handshake_;
  int64_t attempted_ns_ = 0;
  int64_t retry_ns_ = 0;
  int64_t backoff_ns_ = kBackoffNsMin;
  int64_t advanced_ns_ = 0;
  std::string last_failure_;
};

}  // namespace agentgpu::client

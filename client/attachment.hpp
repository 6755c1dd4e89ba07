// The client behind the C API: a channel, its connection, and reattachment after a restart or a fork.
// Functions that return an int return a count or an error code, as in agentgpu.h, and don't throw.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "agentgpu/agentgpu.hpp"
#include "client/channel.hpp"
#include "client/handshake.hpp"
#include "client/reconnector.hpp"
#include "client/waker.hpp"
#include "shm/spin_policy.hpp"

namespace agentgpu::client {

class Attachment {
 public:
  // Without a `timeout` the client ends with its daemon.
  Attachment(const std::string& socket, std::optional<ReconnectTimeout> timeout);

  int submit(std::span<const agentgpu_input> inputs);
  int poll(std::span<agentgpu_decision> decisions);
  int wait(std::span<agentgpu_decision> decisions, int timeout_ms);
  int arm();
  int fd();

  // For a client with nothing else in its ring.
  void submit_query(const Query& query);
  [[nodiscard]] uint32_t shards() const { return channel_.shards(); }
  // 0 without a journal. Throws in a forked child that has yet to attach.
  [[nodiscard]] uint64_t id() const;
  [[nodiscard]] const Match& match() const { return channel_.match(); }

  agentgpu_name find_name(std::string_view text);
  [[nodiscard]] const char* name_text(agentgpu_name name) const;

  // Call it before disconnecting. If the daemon has restarted unnoticed, it gets the inputs that the last one
  // never took.
  void hand_over();

 private:
  // In attachment.cpp: a daemon serves this client.
  [[nodiscard]] bool is_served() const {
    return forks_ == forks && !is_disconnected_ && channel_.closure() == shm::Closure::kNone;
  }
  [[nodiscard]] bool survives_restarts() const { return client_id_ != 0; }
  int refuse(const agentgpu_input& input);
  int poll_unserved(std::span<agentgpu_decision> decisions);
  void ring();
  void check_on_silence();
  int sleep_until(int64_t until_ns);

  // In reattachment.cpp: no daemon serves it, or the process has forked.
  using Attempt = std::optional<Grant> (Reconnector::*)();
  Attachment(const std::string& socket, std::optional<ReconnectTimeout> timeout, Grant grant);
  int restore_service(Attempt attempt = &Reconnector::advance);
  void reconnect(Attempt attempt);
  void reconnect_if_lost();
  void notice_loss();
  void reattach(Grant grant);
  void attach_in_child();
  void adopt_catalog(const Grant& grant);
  void close(const Error& cause);
  void update_waker();

  uint32_t forks_ = forks;
  bool is_disconnected_ = false;  // From the first sign that the daemon has gone, until one is back.
  uint64_t client_id_;            // 0 unless it survives restarts.
  int64_t check_ns_ = 0;          // When an empty poll looks for a hang-up; 0 after a decision.
  shm::SpinPolicy spin_{};        // For `wait`.

  Uninherited rings_;
  shm::Mapped<const shm::Catalog> catalog_;  // Each daemon's in turn, at the same address.
  Channel channel_;
  Connection connection_;
  Uninherited lock_;

  std::string socket_;
  std::optional<ReconnectTimeout> timeout_;
  // Those whose meaning the caller has been told, and which the next daemon must therefore have too.
  mutable std::bitset<limits::kNames> names_given_;
  std::optional<Waker> waker_;
  std::optional<Reconnector> reconnector_;
  std::optional<Error> closure_;
};

}  // namespace agentgpu::client

// One spell as the leader: on a thread of its own, it recovers from the database and serves every machine.
// After any failure it is over, and the next term starts from what the database has.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>

#include "daemon/cluster/context.hpp"
#include "daemon/cluster/threads.hpp"

namespace agentgpu::daemon {

class PeerServer;
class Server;

// Any thread may use it.
class Term {
 public:
  struct Start {
    int64_t token;
    int64_t held_until_ns;  // On this machine's clock, and no later than the lease's end.
    int64_t last_lease_ms;
  };

  Term(const ClusterContext& context, const Start& start, const Event& has_ended);
  Term(const Term&) = delete;
  Term& operator=(const Term&) = delete;
  ~Term();

  [[nodiscard]] int64_t token() const { return start_.token; }
  [[nodiscard]] bool is_held() const {
    return shm::monotonic_ns() < std::min(held_until_ns_.load(), ends_by_ns_.load());
  }
  void hold_until(int64_t until_ns) { held_until_ns_ = until_ns; }

  // It closes the connection unless it is serving.
  void accept(shm::Descriptor socket);
  [[nodiscard]] bool is_serving();

  // It finishes the commits under way, for as long as the lease is held.
  void stop() const { stop_.raise(); }
  [[nodiscard]] bool is_over() const { return is_over_; }
  // Once it is over.
  void throw_if_failed() const;

 private:
  void lead();
  void lead_while_leased();
  void serve(Server& server, PeerServer& peers);

  const ClusterContext& context_;
  Start start_;
  std::atomic<int64_t> held_until_ns_;
  std::atomic<int64_t> ends_by_ns_ = INT64_MAX;  // So that one which hangs as it stops gives the lease up.
  Event stop_;
  std::mutex peers_mutex_;
  PeerServer* peers_ = nullptr;
  std::exception_ptr failure_;
  std::atomic<bool> is_over_ = false;
  std::thread thread_;
};

}  // namespace agentgpu::daemon

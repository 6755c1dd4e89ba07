// One spell as the leader: on a thread of its own, it recovers from the database and serves every machine.
// After any failure it is over, and the next term starts from what the database has.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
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
  // `held_until_ns` is on this machine's clock, and no later than the lease's end. `on_end` is its last act.
  Term(const ClusterContext& context, int64_t token, int64_t held_until_ns, std::function<void()> on_end);
  Term(const Term&) = delete;
  Term& operator=(const Term&) = delete;
  ~Term();

  [[nodiscard]] int64_t token() const { return token_; }
  [[nodiscard]] bool is_held() const { return shm::monotonic_ns() < held_until_ns_; }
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
  void serve(Server& server, PeerServer& peers);

  const ClusterContext& context_;
  int64_t token_;
  std::atomic<int64_t> held_until_ns_;
  Event stop_;
  std::mutex peers_mutex_;
  PeerServer* peers_ = nullptr;
  std::exception_ptr failure_;
  std::atomic<bool> is_over_ = false;
  std::thread thread_;
};

}  // namespace agentgpu::daemon

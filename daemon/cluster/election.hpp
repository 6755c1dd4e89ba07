// Watches the lease, takes it when it is free, and keeps it for as long as this machine's term goes well.
// It has a thread and a connection of its own, so that no commit can delay a renewal.
#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "cluster/database/membership.hpp"
#include "daemon/cluster/term.hpp"
#include "daemon/cluster/upstream.hpp"

namespace agentgpu::daemon {

cluster::Connection::Patience election_patience(const ClusterOptions& options);

class Election {
 public:
  // `wake` makes it look at once.
  Election(ClusterContext& context, cluster::Connection connection, cluster::Machine machine,
           Upstream& upstream, MachineStatus& status, const Event& wake);
  Election(const Election&) = delete;
  Election& operator=(const Election&) = delete;
  // Ends the term, and hands the lease on.
  ~Election();

  // These two are for any thread. Unless this machine leads, there is no term and the connection is closed.
  std::shared_ptr<Term> term();
  void accept(shm::Descriptor socket);

  // Becomes readable when this machine can't go on; `throw_failure` then says why.
  [[nodiscard]] int failure_fd() const { return has_failed_.fd(); }
  [[noreturn]] void throw_failure() const { std::rethrow_exception(failure_); }

 private:
  void run();
  bool take_turn();
  void look();
  void report();
  void renew();
  void follow(const cluster::Lease& lease);
  void take_lease();
  void end_term();

  ClusterContext& context_;
  Upstream& upstream_;
  MachineStatus& status_;
  const Event& wake_;
  int64_t lease_ms_;
  int64_t period_ns_;

  std::optional<cluster::Connection> connection_;
  cluster::Machine machine_;
  cluster::Census census_;
  cluster::Lease lease_;
  int64_t followed_token_ = 0;
  int64_t token_to_release_ = 0;
  int64_t report_ns_ = 0;     // When that is next due.
  int64_t stands_ns_ = 0;     // It takes no lease before this.
  int64_t reachable_ns_ = 0;  // When this leader last had a follower, or needed none.
  bool is_resigning_ = false;
  bool owes_note_ = false;

  std::mutex term_mutex_;
  std::shared_ptr<Term> term_;
  std::atomic<bool> is_stopping_ = false;
  std::exception_ptr failure_;
  Event has_failed_;
  std::thread thread_;
};

}  // namespace agentgpu::daemon

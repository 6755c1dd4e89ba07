// This machine's tie to the leader. Its thread vouches for the clients, and fetches the status page.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "cluster/peers/peer.hpp"
#include "daemon/cluster/context.hpp"
#include "daemon/cluster/local_clients.hpp"
#include "daemon/cluster/machine_status.hpp"
#include "daemon/cluster/threads.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::daemon {

struct Leader {
  using Connect = std::function<shm::Descriptor(int stop_fd)>;

  Leader(int64_t its_token, std::string its_address, Connect to_it)
      : token(its_token), address(std::move(its_address)), connect(std::move(to_it)) {}

  int64_t token;
  std::string address;
  Connect connect;                    // Throws `Broken`.
  Event is_gone = {};                 // Ends its connections.
  std::atomic<int64_t> lease_ns = 0;  // Once it has welcomed this machine.

  [[nodiscard]] cluster::Timing timing() const { return {lease_ns}; }
};

// Any thread may use it.
class Upstream {
 public:
  // `on_trouble` is called when the leader fails, or has lost commits.
  Upstream(const ClusterContext& context, const std::string& socket, LocalClients& clients,
           MachineStatus& status, std::function<void()> on_trouble);
  Upstream(const Upstream&) = delete;
  Upstream& operator=(const Upstream&) = delete;
  ~Upstream();

  // Breaks all connections to the last one.
  void follow(std::shared_ptr<Leader> leader);
  // Ends the clients' connections, and every wait for a leader.
  void stop();

  // That of the leader, if it has answered lately, or 0.
  [[nodiscard]] int64_t token_in_touch();
  // Whether that has been noticed since the last call.
  bool take_lost_commits() { return has_lost_commits_.exchange(false); }

  // Null if none has welcomed this machine by then.
  std::shared_ptr<Leader> await_leader(int64_t until_ns);
  // Sends the hello. The peer keeps the leader alive.
  cluster::Peer connect(const std::shared_ptr<Leader>& leader, cluster::Hello hello);

 private:
  cluster::Peer open(const std::shared_ptr<Leader>& leader, cluster::Hello hello, int stop_fd);
  void note_position(const Leader& leader, const cluster::Position& position);
  void keep_in_touch();
  void attend(const std::shared_ptr<Leader>& leader);
  void take_welcome(Leader& leader, const cluster::Welcome& welcome);

  const ClusterContext& context_;
  LocalClients& clients_;
  MachineStatus& status_;
  std::function<void()> on_trouble_;
  std::atomic<bool> has_lost_commits_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Leader> leader_;
  bool is_welcome_ = false;
  bool is_stopping_ = false;
  int64_t heard_ns_ = 0;
  shm::Mapped<cluster::Seen> seen_;  // In a file, since the clients may outlast this daemon.

  Event interrupt_;  // For this thread's connection, which outlasts the clients' at a stop.
  bool is_ending_ = false;
  std::thread thread_;
};

}  // namespace agentgpu::daemon

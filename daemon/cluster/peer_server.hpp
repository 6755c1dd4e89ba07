// The leader's end of every machine's connections, its own included. Each has a thread, which passes it on to
// the socket loop as if the client were here.
#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "daemon/cluster/context.hpp"
#include "daemon/cluster/handshakes.hpp"
#include "daemon/cluster/roster.hpp"
#include "daemon/socket/server.hpp"
#include "daemon/ticker.hpp"

namespace agentgpu::daemon {

class PeerServer {
 public:
  struct Leadership {
    std::vector<cluster::TermStart> history;  // Ends with its own.
    int64_t last_lease_ms;
    std::function<bool()> is_held;
    const journal::Pairing& now;
    int status_file;
  };

  // On the socket loop's thread.
  PeerServer(const ClusterContext& context, Leadership leadership, Server& server,
             EngineThread& engine_thread, StoreServer& store);
  PeerServer(const PeerServer&) = delete;
  PeerServer& operator=(const PeerServer&) = delete;
  ~PeerServer();

  // For any thread. The socket is non-blocking.
  void accept(shm::Descriptor socket);

 private:
  void serve(shm::Descriptor socket);
  cluster::Hello await_hello(cluster::Peer& peer);
  void admit(cluster::Peer& peer, const cluster::Hello& hello);
  void serve_machine(cluster::Peer& peer, const cluster::Hello& hello);
  void serve_rings(cluster::Peer& peer, const Caller& caller, const Message& request);
  void serve_request(cluster::Peer& peer, const Caller& caller, const Message& request);
  void pass_reply(cluster::Peer& peer, int socket, shm::MessageKind request);

  shm::Descriptor connect(const Caller& caller);
  void dismiss_if_away(uint64_t client_id);
  void post(std::function<void()> work);
  void run_posted();

  const ClusterContext& context_;
  Leadership leadership_;
  cluster::Timing timing_;
  Server& server_;
  EngineThread& engine_thread_;
  StoreServer& store_;

  std::mutex posted_mutex_;
  std::vector<std::function<void()>> posted_;
  Event has_posted_;
  Ticker period_;
  Roster roster_;
  Handshakes handshakes_;
  ConnectionThreads threads_;
};

}  // namespace agentgpu::daemon

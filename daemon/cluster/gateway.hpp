// A machine's socket. To its clients it is the daemon; each of their connections has a thread that relays it
// to the leader. When that fails the gateway hangs up, and the client returns as it does after a restart.
#pragma once

#include <map>
#include <mutex>

#include "daemon/cluster/messages.hpp"
#include "daemon/cluster/upstream.hpp"

namespace agentgpu::daemon {

class Gateway {
 public:
  Gateway(const ClusterContext& context, Upstream& upstream, LocalClients& clients, MachineStatus& status)
      : context_(context), upstream_(upstream), clients_(clients), status_(status) {}
  Gateway(const Gateway&) = delete;
  Gateway& operator=(const Gateway&) = delete;
  ~Gateway() { upstream_.stop(); }

  void accept(int listener);

 private:
  // One try at passing a request on.
  struct Attempt {
    int socket;
    const Message& request;
    std::shared_ptr<Leader> leader;
    cluster::Hello hello;
    bool may_repeat = true;
  };

  bool count_connection(const Caller& caller, int change);
  void serve(int socket, const Caller& caller);
  void relay_request(Attempt& attempt);
  void relay_rings(Attempt& attempt);

  const ClusterContext& context_;
  Upstream& upstream_;
  LocalClients& clients_;
  MachineStatus& status_;
  std::mutex counts_mutex_;
  std::map<uint32_t, int> connections_;  // By uid.
  ConnectionThreads threads_;
};

}  // namespace agentgpu::daemon

// A client's rings and catalog on its own machine. To the client this is the engine, which is always parked.
#pragma once

#include <string_view>

#include "cluster/peers/peer.hpp"
#include "cluster/peers/ring_mirror.hpp"
#include "daemon/storage/client_locks.hpp"
#include "shm/catalog.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::daemon {

// Each function throws `Broken` if the peer fails.
class ClientRings {
 public:
  // From the body of a kAttached. It returns once it has all that the leader had for the client.
  ClientRings(cluster::Peer& peer, std::string_view starts, cluster::Timing timing);

  // The rest of the client's handshake.
  void hand_over(int socket, ClientLocks::Lock&& lock, int stop_fd);
  // Returns once the client has left, or has been shut out for writing rubbish.
  void relay(int socket);

 private:
  std::vector<cluster::ClientSideMirror::Start> start(std::string_view starts);
  void take(const cluster::Frame& frame);
  void park();
  bool send_inputs();
  void wake_client(int socket);

  cluster::Peer& peer_;
  cluster::Timing timing_;
  shm::Descriptor rings_file_;
  shm::PerShard<shm::Segment> segments_;
  shm::Descriptor catalog_file_ = shm::create_memfd("agentgpu-catalog", sizeof(shm::Catalog));
  shm::Mapped<shm::Catalog> catalog_{catalog_file_, shm::Access::kReadWrite};
  cluster::ClientSideMirror mirror_;
  uint32_t closure_ = 0;
  uint32_t parkings_ = 0;
  uint32_t woken_from_ = 0;
  int64_t thorough_ns_ = 0;  // When the heads are next sent, however little they have moved.
};

}  // namespace agentgpu::daemon

// A client's stand-in on the leader: it attaches to the daemon as the client would, and mirrors its rings.
//
// It outlasts the connection to the client's machine, since to the daemon a hang-up is a departure.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>

#include "cluster/peers/file_mirror.hpp"
#include "cluster/peers/ring_mirror.hpp"
#include "daemon/cluster/messages.hpp"
#include "daemon/cluster/threads.hpp"
#include "daemon/engine/engine_thread.hpp"

namespace agentgpu::daemon {

class RelayedClient {
 public:
  struct Daemon {
    EngineThread& engine_thread;
    std::function<shm::Descriptor()> connect;
    int stop_fd;
  };

  // Takes the place of any other thread that is relaying it. Returns true if the client has left, and false
  // if it has been dropped or has another connection. Throws `Refused` or `Broken`.
  bool relay(cluster::Peer& peer, const Message& request, const std::string& space, const Daemon& daemon);

  // The rest are for any thread.
  void drop();
  // Returns false if it comes too late.
  bool vouch();
  // Returns false once it has gone too many periods without that.
  bool count_period() { return ++unvouched_ <= cluster::Timing::kEvictionPeriods; }
  // Whether its machine has the names of so many loads, or has no connection. If not, they are sent.
  bool has_names_of(uint64_t loads);

 private:
  void attach(const Message& request, const Daemon& daemon);
  cluster::LeaderSideMirror begin(cluster::Peer& peer);
  bool pump(cluster::Peer& peer, uint32_t turn, EngineThread& engine_thread);
  bool take_frames(cluster::Peer& peer, cluster::LeaderSideMirror& mirror);
  void wake_engine();

  std::atomic<uint32_t> unvouched_ = 0;
  std::atomic<uint32_t> turn_ = 0;
  std::atomic<bool> is_dropped_ = false;
  std::atomic<uint64_t> loads_seen_ = UINT64_MAX;
  Event wake_;

  std::mutex mutex_;  // The thread that relays it has this, and all below.
  std::string space_;
  shm::Descriptor socket_;
  shm::Descriptor catalog_;
  shm::PerShard<shm::Segment> segments_;
  uint32_t sleeps_ = 0;
  std::array<uint32_t, limits::kShards> rung_for_{};
};

}  // namespace agentgpu::daemon

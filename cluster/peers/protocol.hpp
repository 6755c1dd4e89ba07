// What a machine and its leader say to each other, inside TLS. A connection serves one purpose:
//
//   kHello -> kWelcome, and then each kVouch -> kStatus
//   kHello, kRequest -> kReply, after a kFile if the reply has a descriptor.
//     After the reply to kStore or kRelay, both send kBytes
//   kHello, kRequest to attach -> kAttached, kCatalog, kRings. Then both send kRings, and each kCatalog ->
//   kSeen
//
// A hello or a request may get a kReply that refuses it. Either side sends kPing when it has had nothing to
// say. kLeave says that the other end of the relayed connection has closed. A connection that only breaks
// says nothing about its client.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "cluster/database/history.hpp"
#include "shm/protocol.hpp"
#include "shm/slot_set.hpp"
#include "shm/status.hpp"

namespace agentgpu::cluster {

// Raise it with any change to this file, but leave the frame's head, the first two kinds and the first three
// fields of `Hello`.
inline constexpr uint32_t kPeersVersion = 1;
inline constexpr uint32_t kPeerFrameBytesMax = 16 << 20;  // A whole catalog fits, or 16 full rings.

// The connection is of no further use.
class Broken : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class FrameKind : uint32_t {
  kHello = 1,
  kReply,  // A message of shm/protocol.hpp.
  kPing,
  kWelcome,
  kVouch,     // `Vouch`, the ids of the clients that are alive, and then of those that have ended.
  kStatus,    // Pages of the status page.
  kRequest,   // As kReply.
  kFile,      // 64 bits of size, and pages.
  kBytes,     // For the client, or from it.
  kAttached,  // A `RingStart` for each shard.
  kCatalog,   // 64 bits that count the leader's loads, and pages.
  kSeen,      // That count.
  kRings,     // For some shards, a `RingProgress` and its slots.
  kLeave
};

struct FrameHead {
  FrameKind kind;
  uint32_t bytes;     // That follow.
  int64_t stamp_ns;   // A machine's `boot_ns`. The leader gives back the last that it has had.
  Position position;  // From the leader.
};

struct Frame {
  FrameHead head;
  std::string_view body;
};

struct Hello {
  uint32_t peers_version = kPeersVersion;
  uint32_t rings_version = shm::kRingsVersion;
  uint32_t requests_version = shm::kRequestsVersion;
  uint32_t status_version = shm::kStatusVersion;  // If it differs, the machine gets no pages of status.
  int64_t token = 0;                              // Of the term that it is meant for.
  Seen seen = {};

  // The rest is the client's, and empty on the machine's own connection.
  std::array<char, limits::kNameBytes + 9> space = {};
  uint64_t new_client_id = 0;
  uint32_t pid = 0;
  uint32_t uid = 0;
  uint64_t is_operator = 0;
};

struct Welcome {
  int64_t term;
  int64_t lease_ns;
  int64_t clock_ns;           // The leader's, on which its status page has its times.
  uint64_t has_lost_commits;  // Of those in `Hello::seen`.
};

struct Vouch {
  uint64_t alive_count;
};

struct RingStart {
  uint32_t input_head;
  uint32_t input_tail;  // The leader has the inputs before it.
  uint32_t decision_head;
  uint32_t unused;
  shm::SlotSet spent;
};

struct RingProgress {
  uint32_t shard;
  uint32_t slots;    // That follow, for the ring that the sender's side fills.
  uint32_t head;     // Of the other ring.
  uint32_t closure;  // From the leader.
};

static_assert(sizeof(FrameHead) == 32 && sizeof(Hello) == 152 && sizeof(RingProgress) == 16);

// These follow from the leader's lease.
struct Timing {
  int64_t lease_ns;

  // After this much silence a connection is broken.
  [[nodiscard]] constexpr int64_t silence_ns() const { return lease_ns; }
  [[nodiscard]] constexpr int64_t vouch_period_ns() const { return lease_ns / 20; }
  // A client that nobody has vouched for in so many periods is dropped.
  static constexpr uint32_t kEvictionPeriods = 40;
  // A client reads decisions for this long after a stamp that the leader gave back, so it has stopped by
  // then.
  [[nodiscard]] constexpr int64_t trust_ns() const { return lease_ns * 3 / 2; }
};

}  // namespace agentgpu::cluster

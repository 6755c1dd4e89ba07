// The status page: a file beside the socket, so that it can be read while the daemon is stuck.
// Numbers are written and read one at a time with relaxed order, so they are not all of one instant.
#pragma once

#include <array>
#include <cstdint>

#include "shm/amount_table.hpp"
#include "shm/histogram.hpp"
#include "shm/policy.hpp"
#include "shm/records.hpp"

namespace agentgpu::shm {

// Raise it with any change to the page. Only agentgpuctl reads that, so clients are not affected.
inline constexpr uint32_t kStatusVersion = 8;

enum Counter : uint8_t {
  // The first `kStatusCount` count steps by their `Status`.
  kRounds = kStatusCount,  // That did some work.
  kNotices,                // Sent to owners.
  kPostponed,              // Notices that had to wait for room.
  kExpired,                // Final sessions forgotten after their time.
  kEvicted,                // Final sessions that gave way to new ones.
  kHandedOut,              // Copies of calls sent to workers.
  kHandedOutAgain,         // Those of them that a departed worker had held.
  // From here on they are gauges, not counters.
  kSessions,
  kTimers,  // Sessions with a timer running.
  kWaitingClaims,
  kHoldingClaims,
  kTimerLagNs,   // How long the earliest timer has been due.
  kLastRoundNs,  // On CLOCK_MONOTONIC.
  kCounterCount
};

struct RouteCounters {
  uint64_t cohorts;
  uint64_t steps;
  uint64_t largest;
};

// Current counts by version, queue, worker and namespace.
struct Census {
  struct Version {
    uint32_t sessions;
    uint32_t finals;   // Among them.
    uint32_t orphans;  // Likewise, when they were last counted.
  };
  struct Worker {
    uint32_t queue;
    uint32_t capacity;
    uint32_t held;
  };

  std::array<Version, limits::kVersions> versions;
  std::array<uint32_t, limits::kQueues + 1> waiting;  // Copies of calls, by queue.
  std::array<Worker, limits::kClients> workers;       // By port.
  std::array<uint32_t, limits::kSpaces> charged;      // Sessions that count against the namespace's quota.
};

// The part that a shard's scheduler writes. The page has those of all shards in one.
struct Counters {
  std::array<uint64_t, kCounterCount> totals;
  Ledger ledger;
  Census census;
  AmountTable amounts;  // Only the first shard has any.
  std::array<RouteCounters, limits::kRoutes> routes;
};

struct StatusPage {
  // Text that changes while it may be read. It ends in a zero byte.
  template <size_t Bytes>
  using Label = std::array<uint64_t, Bytes / 8 + 1>;
  using NameLabel = Label<limits::kNameBytes>;

  struct Client {
    uint32_t attached;
    uint32_t pid;  // For people to read; nothing depends on it.
    uint32_t uid;
    uint32_t space;
    uint32_t input_slots;  // Of its fullest ring, as is the next.
    uint32_t decision_slots;
    int64_t attached_ns;
  };
  struct Namespace {
    Label<limits::kNameBytes + 7> name;
    uint32_t sessions_max;
  };
  struct Version {
    NameLabel program;
    uint32_t number;  // 0 if the place is free.
    uint32_t space;
    uint32_t is_current;
    uint32_t is_compiled;
  };
  struct Queue {
    NameLabel name;
    uint32_t space;
  };
  struct Route {
    // A line for each program that has its rules: "program/state/event" or "program/open".
    Label<3 * limits::kNameBytes + 2> label;
  };

  struct Journal {
    uint64_t bytes;    // Of all its files.
    uint64_t commits;  // Each is one write and one sync.
    uint64_t compactions;
    uint64_t away_clients;      // That live, and have not attached since the daemon started.
    uint64_t unsynced_bytes;    // Logged, and not yet on disk.
    int64_t unsynced_since_ns;  // When the oldest of them was logged, or 0.
  };

  // What a machine of a cluster knows by itself. The rest of its page is a copy of the leader's.
  struct Cluster {
    uint64_t term;
    uint64_t is_leader;
    uint64_t has_leader;  // That it is in touch with.
    uint64_t has_database;
    uint64_t machines;    // That are alive, with this one.
    uint64_t candidates;  // Those of them that may lead.
    uint64_t has_asynchronous_standby;
    int64_t lost_commits_ms;  // The date when a machine last noticed that, or 0.
    int64_t clock_offset_ns;  // Makes the leader's times this machine's.
    int64_t date_offset_ns;   // See `StoreInfo`.
    Label<255> url;           // Without a password. Empty outside a cluster.
    Label<255> leader;        // Its address.
    Label<511> problem;       // Why it has no leader or no database.
  };

  uint32_t layout_version;  // Stays first in every version.
  uint32_t pid;
  std::array<char, 8> engine;           // "cpu" or "cuda".
  std::array<char, 256> engine_reason;  // Why it was chosen.
  std::array<char, 16> socket_loop;     // Always "epoll".
  std::array<char, 16> journal_io;      // "io_uring" or "plain"; empty without a state folder.
  std::array<char, 4096> state_dir;
  std::array<char, 256> recovered_from;  // The GPU's failure that this daemon came back from, if any.
  int64_t started_ns;
  uint64_t sessions_max;
  uint32_t shards;
  Policy policy;

  int64_t heartbeat_ns;  // The slowest shard's last round or, while it is parked, its thread's last look.
  uint64_t launches;
  uint32_t parked;
  uint32_t draining;
  uint32_t reload_failed;  // 1 if the last reload of the programs folder failed.

  // Odd while the counts and the four tables at the end change.
  uint32_t edition;
  uint32_t space_count;
  uint32_t version_count;
  uint32_t queue_count;  // Includes the unused queue 0.
  uint32_t route_count;  // Includes the unused route 0.

  Journal journal;
  Histogram latency;  // From a submit until its decisions are in the ring; a sample of them.
  Histogram commit_time;
  std::array<Client, limits::kClients> clients;
  alignas(128) Counters counters;

  std::array<Namespace, limits::kSpaces> spaces;
  std::array<Version, limits::kVersions> versions;
  std::array<Queue, limits::kQueues + 1> queues;
  std::array<Route, limits::kRoutes> routes;

  Cluster cluster;
};

// A live engine beats at least this often.
inline constexpr int64_t kHeartbeatPeriodNs = 500'000'000;

}  // namespace agentgpu::shm

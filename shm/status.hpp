// The status page: a file beside the socket, so that it can be read while the daemon is stuck.
// Numbers are written and read one at a time with relaxed order; together they are no snapshot.
#pragma once

#include <array>
#include <cstdint>

#include "shm/policy.hpp"
#include "shm/records.hpp"

namespace agentgpu::shm {

enum Counter : uint8_t {
  // The first `kStatusCount` count steps by their `Status`.
  kSessions = kStatusCount,
  kRounds,          // That did some work.
  kNotices,         // Sent to owners.
  kPostponed,       // Notices that had to wait for room.
  kExpired,         // Final sessions forgotten after their time.
  kEvicted,         // Final sessions that gave way to new ones.
  kHandedOut,       // Copies of calls sent to workers.
  kHandedOutAgain,  // Those of them that a departed worker had held.
  kLastRoundNs,     // On CLOCK_MONOTONIC.
  kCounterCount
};

struct RouteCounters {
  uint64_t cohorts;
  uint64_t steps;
  uint64_t largest;
};

// The part that the scheduler writes.
struct Counters {
  std::array<uint64_t, kCounterCount> totals;
  Ledger ledger;
  std::array<RouteCounters, limits::kRoutes> routes;
};

struct StatusPage {
  struct Client {
    uint32_t attached;
    uint32_t pid;  // For people to read; nothing depends on it.
    uint32_t input_slots;
    uint32_t decision_slots;
  };
  // The first place where a route's rules were seen, as "program/state/event" or "program/open".
  using RouteLabel = std::array<char, 3 * (limits::kNameBytes + 1)>;

  struct Journal {
    uint64_t bytes;    // Of all its files.
    uint64_t commits;  // Each is one write and one sync.
    uint64_t compactions;
    uint64_t away_clients;  // That live, and have not attached since the daemon started.
  };

  uint32_t layout_version;  // Stays first in every version.
  uint32_t pid;
  std::array<char, 8> engine;           // "cpu" or "cuda".
  std::array<char, 256> engine_reason;  // Why it was chosen.
  std::array<char, 16> socket_loop;     // "io_uring" or "epoll".
  std::array<char, 16> journal_io;      // "io_uring" or "plain"; empty without a state folder.
  std::array<char, 256> state_dir;
  std::array<char, 256> recovered_from;  // The GPU's failure that this daemon came back from, if any.
  uint64_t started_ns;
  uint64_t sessions_max;
  Policy policy;

  uint64_t heartbeat_ns;  // The engine's last round or, while it is parked, its thread's last look.
  uint64_t launches;
  uint32_t parked;
  uint32_t version_count;  // Of all programs.
  uint32_t route_count;    // Stored with release after the labels; includes route 0, which is none.

  Journal journal;
  std::array<Client, limits::kClients> clients;
  alignas(128) Counters counters;
  std::array<RouteLabel, limits::kRoutes> route_labels;
};

// A live engine beats at least this often.
inline constexpr int64_t kHeartbeatPeriodNs = 500'000'000;

}  // namespace agentgpu::shm

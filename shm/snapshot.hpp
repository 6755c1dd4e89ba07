// A copy of the status page as plain values. Taking one needs nothing of the daemon, and never holds it up.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shm/status.hpp"

namespace agentgpu::shm {

// The counters that only grow, by the names that they have in every output.
inline constexpr std::array<std::string_view, kSessions> kCounterNames{
    "applied", "timer",     "duplicate", "stale",   "ignored",    "refused",         "rounds",
    "notices", "postponed", "expired",   "evicted", "handed_out", "handed_out_again"};
// Likewise for the ledger.
inline constexpr std::array<std::string_view, kMarginNs> kFateNames{"admitted", "in_cohort", "fallback",
                                                                    "late",     "refused",   "waiting"};

struct Snapshot {
  struct Namespace {
    std::string name;   // "uid:1000" or "shared:NAME".
    uint32_t sessions;  // That count against its quota.
    uint32_t sessions_max;
  };
  struct Client {
    uint32_t port;
    uint32_t pid;
    uint32_t uid;
    std::string space;
    int64_t attached_ns;
    uint32_t input_slots;     // That the engine has yet to give back.
    uint32_t decision_slots;  // That the client has yet to read.
    std::string queue;        // That it serves, or empty.
    uint32_t capacity;
    uint32_t held;
  };
  struct Version {
    std::string space;
    std::string program;
    uint32_t number;
    bool is_current;   // New sessions get it. Any other is freed after its last session.
    bool is_compiled;  // Or else its routes are interpreted.
    uint32_t running;
    uint32_t finals;
    uint32_t orphans;  // Counted only by a daemon that serves metrics.
  };
  struct Queue {
    std::string space;
    std::string name;
    uint32_t waiting;  // Copies of calls that no worker holds.
    uint32_t workers;
    uint32_t capacity;
    uint32_t held;
  };
  struct Amount {
    std::string space;
    std::string key;
    int64_t spent;
    int64_t held;
    int64_t holders;
    int64_t waiting;
  };
  struct Route {
    uint32_t number;    // Another route may get it once this one's programs are freed.
    std::string label;  // As in "budget/open, tool_call/open".
    RouteCounters counters;
    std::string first_place = {};  // The part that stays when other programs come to share the route.
  };
  struct Journal {
    std::string state_dir;
    std::string io;
    StatusPage::Journal figures;
    int64_t lag_ns;  // The age of the oldest step that is not on disk.
    Histogram commit_time;
  };

  // What a machine knows by itself. See `StatusPage::Cluster`.
  struct Cluster {
    std::string url;
    std::string leader;
    std::string problem;
    uint64_t term;
    uint64_t machines;
    uint64_t candidates;
    int64_t lost_commits_ms;
    int64_t date_offset_ns;
    bool is_leader;  // And it has recovered, so that the other figures are its own.
    bool has_leader;
    bool has_database;
    bool has_asynchronous_standby;
  };

  // Its other figures are then the last that it had from one.
  [[nodiscard]] bool lacks_leader() const { return cluster && !cluster->has_leader; }
  // A machine of a cluster has no figures until its first leader has sent some.
  [[nodiscard]] bool has_figures() const { return !cluster || !engine.empty(); }
  // A few beats may be lost to a busy machine.
  [[nodiscard]] bool is_stuck() const {
    return !lacks_leader() && taken_ns - heartbeat_ns > 4 * kHeartbeatPeriodNs;
  }

  // Times are on this machine's CLOCK_MONOTONIC.
  int64_t taken_ns = 0;
  int64_t started_ns = 0;
  int64_t heartbeat_ns = 0;
  uint32_t pid = 0;
  std::string engine;
  std::string engine_reason;
  std::string socket_loop;
  std::string recovered_from;
  uint64_t sessions_max = 0;
  uint32_t shards = 0;
  Policy policy = kDefaultPolicy;
  uint64_t launches = 0;
  bool is_parked = false;
  bool is_draining = false;
  bool has_failed_reload = false;

  std::array<uint64_t, kCounterCount> totals{};
  std::optional<Ledger::Entries> ledger;  // Only under a deadline.
  Histogram latency{};
  std::optional<Journal> journal;
  std::optional<Cluster> cluster;  // Not on a page that came in reply to a request.
  bool is_from_leader = false;     // Then a client's pid and uid may be those of another machine.

  std::vector<Namespace> spaces;
  std::vector<Client> clients;    // The attached ones.
  std::vector<Version> versions;  // By namespace, program and number.
  std::vector<Queue> queues;      // Those of loaded programs.
  std::vector<Amount> amounts;    // The longest line first.
  std::vector<Route> routes;      // Those that have run.
};

Snapshot take_snapshot(const StatusPage& page);

}  // namespace agentgpu::shm

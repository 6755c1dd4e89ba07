// A shard is one part of the sessions, with all that is needed to step them. One team runs it: a CPU thread
// or a GPU block (team.hpp). `Engine` owns the memory, and the team gets this plain handle to it.
#pragma once

#include <array>
#include <cstdint>

#include "device/cuda/tuning.hpp"
#include "device/host/control.hpp"
#include "device/marks.hpp"
#include "device/observe/census_counts.hpp"
#include "device/queues/lease.hpp"
#include "device/round/scratch.hpp"
#include "device/rules/tables.hpp"
#include "device/state.hpp"
#include "shm/segment.hpp"
#include "shm/sharding.hpp"
#include "shm/status.hpp"

namespace agentgpu::device {

// In place of a time before parking: the team spins while that pays.
inline constexpr int64_t kAdaptive = -1;

struct Shard {
  TablesView tables;
  HotBytes hot_bytes;
  uint32_t version_count;
  uint32_t space_count;

  Bucket* buckets;
  Pool* pools;
  SettingsRef* recent_settings;  // By a hash of their values.
  Links* lists;
  std::array<uint64_t*, kTimerLevelsMax> timer_levels;  // Leaves first.
  uint32_t timer_level_count;
  uint32_t bucket_count;
  uint32_t slot_bits;
  uint32_t sessions_max;
  shm::Key hash_seed;  // Secret, so that nobody can pick keys that share a bucket.

  Usage* usage;   // By namespace.
  Lease* leases;  // Numbered from 1.
  uint32_t* lease_buckets;
  Ref* sharing_buckets;  // Two for each of `buckets`; see `SharingIndex`.
  uint32_t leases_max;
  uint32_t step_work_max;  // Over all namespaces.

  PortBinding* attachments;
  uint16_t* polled;  // The attached ports.
  Port* ports;
  uint32_t polled_count;
  uint32_t attachments_version;

  SharedCopy<State> state;
  Scratch* scratch;
  CensusCounts* census_counts;
  QueryTable* queries;
  shm::RouteCounters* route_counters;

  Control* control;
  shm::Counters* counters;
  ChangeLog* log;         // Null without a journal.
  CohortTables* cohorts;  // Null if the policy has no deadline.

  shm::Policy policy;
  Tuning tuning;
  int64_t retention_ns;
  int64_t park_after_ns;    // Or kNever, or kAdaptive.
  int64_t spin_window_ns;   // See `shm::SpinPolicy`.
  int64_t doze_ns;          // How long the host may take to see that the team has left.
  int64_t virtual_now_ns;   // Negative on the real clock.
  int64_t clock_offset_ns;  // From the host's clock to the sessions', which goes on across restarts.
  bool is_draining;
  uint32_t orphan_count_requests;

  uint32_t number;
  uint32_t shards;
  uint64_t* capacity_words;  // By port; see `WorkerCapacity`. Null with one shard.
};

constexpr bool lets_events_wait(const Shard& shard) { return shard.policy.kind != shm::Policy::Kind::kEager; }

AGENTGPU_LANE Session& session_at(const Shard& shard, Ref ref) {
  const uint32_t pool = ref >> shard.slot_bits;
  const size_t slot = ref - (pool << shard.slot_bits);
  AGENTGPU_ASSERT(pool < kPools && shard.pools[pool].records != nullptr);
  return *reinterpret_cast<Session*>(shard.pools[pool].records + slot * record_bytes(pool));
}

AGENTGPU_LANE SessionExtras& extras_at(const Shard& shard, Ref ref) {
  const uint32_t pool = ref >> shard.slot_bits;
  return shard.pools[pool].extras[ref - (pool << shard.slot_bits)];
}
AGENTGPU_LANE SessionExtras& extras_of(const Shard& shard, const Session& session) {
  return extras_at(shard, session.ref);
}

AGENTGPU_LANE const VersionEntry& version_of(const Shard& shard, const Session& session) {
  return shard.tables.versions[shard.tables.labels[session.state].version];
}

// Calls `visit(i, word)` for the session's vars and settings, in the order of their declaration.
template <typename Visit>
AGENTGPU_LANE void each_declared_var(const Shard& shard, Session& session, Visit visit) {
  const VersionEntry& version = version_of(shard, session);
  int64_t* const settings = settings_of(shard.pools, session);
  for (uint32_t i = 0; i < version.declared_count(); ++i) {
    const VarEntry var = shard.tables.vars[version.first_var + i];
    visit(i, (var.is_setting ? settings : session.words())[var.word]);
  }
}

AGENTGPU_LANE QueuePlace& queue_place_at(const Shard& shard, Ref ref) {
  const size_t words = size_t{2} * (ref >> shard.slot_bits);
  return *reinterpret_cast<QueuePlace*>(session_at(shard, ref).words() + words - kQueueWords);
}

AGENTGPU_LANE bool is_served(const Shard& shard, uint32_t handle) {
  return handle != 0 && shard.ports[port_of(handle)].handle == handle;
}

// A timeout that counts from delivery is armed on entering the state like any other, which saves the common
// step a branch. It is void while no attached owner has the call. A delivery or the last answer restarts it.
AGENTGPU_LANE bool is_timeout_void(const Shard& shard, const Session& session, const StateEntry& state) {
  return state.times_delivery && session.pending > 0 &&
         !(session.is(Session::kDelivered) && is_served(shard, session.owner));
}

}  // namespace agentgpu::device

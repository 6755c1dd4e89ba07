// An orphan is a session that needs an owner and has none. A client that leaves makes any number of them at
// once, so they are on no list. The shard only counts the occasions, which tells whether a walk is
// worthwhile.
#pragma once

#include "device/observe/table_walk.hpp"

namespace agentgpu::device {

// An owner is needed to carry out a call, and to close a session that is kept.
AGENTGPU_LANE bool is_orphan(const Shard& shard, const Session& session) {
  if (is_served(shard, session.owner)) return false;
  if (session.is(Session::kFinal)) return session.is(Session::kKeep);
  return session.pending > 0 && !session.is(Session::kIdle) && shard.tables.states[session.state].queue == 0;
}

template <typename Team>
class Orphans {
 public:
  AGENTGPU_LANE explicit Orphans(const Shard& shard) : shard_(shard), state_(*shard.state) {}

  // There may be new ones.
  AGENTGPU_LANE void note_orphaning() const { Team::add(state_.orphanings, 1U); }

  // One lane, when the team is launched. Begins the count that the host has asked for.
  AGENTGPU_LANE void begin_count() const {
    OrphanCount& count = shard_.census_counts->orphans;
    if (state_.is_counting_orphans || count.requests == shard_.orphan_count_requests) return;
    count.requests = shard_.orphan_count_requests;
    if (count.found_none && count.orphanings == state_.orphanings) return;
    count.orphanings = state_.orphanings;
    count.cursor = count.found = 0;
    state_.is_counting_orphans = true;
  }

  AGENTGPU_RARE void count_slice(Team& team) const {
    CensusCounts& counts = *shard_.census_counts;
    OrphanCount& count = counts.orphans;
    const TableWalk<Team> walk(shard_, count.cursor);
    const uint32_t slice = walk.next_slice(team);
    team.each(slice, [&](uint32_t i) {
      const Session& session = walk.prefetching_at(i, slice);
      if (!session.is(Session::kLive) || !is_orphan(shard_, session)) return;
      Team::add(count.by_version[shard_.tables.labels[session.state].version], 1U);
      Team::set(count.found, 1U);
    });
    team.each(slice == 0 ? shard_.version_count : 0, [&](uint32_t i) {
      counts.versions[i].orphans = count.by_version[i];
      count.by_version[i] = 0;
    });
    team.one([&] {
      count.cursor += slice;
      count.found_none = count.found == 0;
      state_.is_counting_orphans = slice > 0;
      state_.made_progress = 1;
    });
  }

 private:
  const Shard& shard_;
  State& state_;
};

}  // namespace agentgpu::device

// Counts sessions by program version, and calls by queue. The counts change only where sessions open and end
// and where calls queue, so a common step pays nothing, and nothing has to scan the table.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

template <typename Team>
class Census {
 public:
  static constexpr int64_t kPeriodNs = 10'000'000;

  AGENTGPU_LANE explicit Census(const Shard& shard) : shard_(shard) {}

  AGENTGPU_LANE void count_open(const Session& session) const { Team::add(version_of(session).sessions, 1U); }
  AGENTGPU_LANE void count_final(const Session& session) const { Team::add(version_of(session).finals, 1U); }
  AGENTGPU_LANE void count_erasure(const Session& session) const {
    Team::add(version_of(session).sessions, ~0U);
    if (session.is(Session::kFinal)) Team::add(version_of(session).finals, ~0U);
    count_timer(session.due_ns(), kNever);
  }

  // For a session whose due time has changed.
  AGENTGPU_LANE void count_timer(int64_t old_ns, int64_t new_ns) const {
    Team::count(shard_.state->totals[shm::kTimers], uint64_t{old_ns == kNever} - uint64_t{new_ns == kNever});
  }

  AGENTGPU_RARE void publish(Team& team) const {
    const CensusCounts& census_counts = *shard_.census_counts;
    shm::Census& shown = shard_.counters->census;
    team.each(shard_.version_count, [&](uint32_t i) {
      Team::poke(shown.versions[i].sessions, census_counts.versions[i].sessions);
      Team::poke(shown.versions[i].finals, census_counts.versions[i].finals);
      Team::poke(shown.versions[i].orphans, census_counts.versions[i].orphans);
    });
    team.each(shard_.tables.queue_count,
              [&](uint32_t i) { Team::poke(shown.waiting[i + 1], census_counts.waiting[i + 1]); });
    team.each(shard_.space_count,
              [&](uint32_t i) { Team::poke(shown.charged[i], shard_.usage[i].sessions); });
    team.each(shard_.polled_count, [&](uint32_t turn) {
      const Port& port = shard_.ports[shard_.polled[turn]];
      shm::Census::Worker& worker = shown.workers[shard_.polled[turn]];
      Team::poke(worker.queue, uint32_t{port.queue});
      Team::poke(worker.capacity, uint32_t{port.capacity});
      Team::poke(worker.held, uint32_t{port.held});
    });
    team.one([&] { shard_.state->census_ns = shard_.state->now_ns; });
  }

 private:
  [[nodiscard]] AGENTGPU_LANE shm::Census::Version& version_of(const Session& session) const {
    return shard_.census_counts->versions[shard_.tables.labels[session.state].version];
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device

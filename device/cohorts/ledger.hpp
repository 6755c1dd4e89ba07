// Accounts for every event, under a policy with a deadline.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

// No time passes in a round on the virtual clock.
AGENTGPU_LANE int64_t margin_ns(const Shard& shard) {
  return shard.virtual_now_ns >= 0 ? 0 : shard.state->cohorts.margin_ns;
}

template <typename Team>
class Ledger {
 public:
  AGENTGPU_LANE explicit Ledger(const Shard& shard)
      : shard_(shard), tables_(*shard.cohorts), state_(shard.state->cohorts) {}

  // For an event that has just come out of its ring. Returns when it was submitted.
  AGENTGPU_LANE int64_t admit(uint32_t i, shm::Segment& segment, uint32_t position) const {
    const int64_t now_ns = shard_.state->now_ns;
    // Ordered by the acquire of the ring's tail. A false time can only shorten its own sender's wait.
    const int64_t claimed_ns = Team::peek(segment.submitted_ns[position % limits::kInputSlots]);
    const int64_t age_ns = arithmetic::subtract(now_ns - shard_.clock_offset_ns, claimed_ns);
    add(shm::kAdmitted, 1);
    return tables_.submitted_ns[i] =
               now_ns - arithmetic::min(arithmetic::max<int64_t>(age_ns, 0), shard_.policy.deadline_ns + 1);
  }

  // For an event that is about to run, once `CohortTables::cohort_sizes` is known.
  AGENTGPU_LANE void start(uint32_t i) const { add(entry_of(i), 1); }

  AGENTGPU_LANE void add(shm::LedgerEntry entry, int64_t events) const {
    Team::count(state_.ledger[entry], static_cast<uint64_t>(events));
  }

  // One lane. The other half is `shm::read_ledger`.
  AGENTGPU_LANE void report() const {
    shm::Ledger& shown = shard_.counters->ledger;
    state_.ledger[shm::kMarginNs] = static_cast<uint64_t>(margin_ns(shard_));
    Team::poke(shown.version, ++state_.ledger_version);
    Team::release_fence();
    for (uint32_t i = 0; i < shm::kLedgerEntries; ++i) Team::poke(shown.entries[i], state_.ledger[i]);
    Team::release(shown.version, ++state_.ledger_version);
  }

 private:
  [[nodiscard]] AGENTGPU_LANE shm::LedgerEntry entry_of(uint32_t i) const {
    const Step& step = shard_.scratch->steps[i];
    if (step.status == shm::Status::kRefused) return shm::kRefusedEvent;
    const bool is_released = state_.cohort_size > 0;
    const int64_t started_ns = is_released ? state_.released_ns : shard_.state->now_ns;
    if (started_ns - tables_.submitted_ns[i] > shard_.policy.deadline_ns) return shm::kLate;
    const bool has_company = step.route != 0 && tables_.cohort_sizes[step.route] >= shard_.policy.min_batch;
    return is_released || has_company ? shm::kInCohort : shm::kFallback;
  }

  const Shard& shard_;
  CohortTables& tables_;
  CohortState& state_;
};

}  // namespace agentgpu::device

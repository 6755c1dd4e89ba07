// Finds, creates and erases leases, on one lane. A worker has at most one for a key, call and index.
#pragma once

#include "device/sessions/circular_list.hpp"
#include "device/sessions/session_table.hpp"

namespace agentgpu::device {

struct OfLeases {
  static AGENTGPU_LANE Links& at(const Shard& shard, Ref ref) { return shard.leases[ref].links; }
};
using LeaseList = CircularList<OfLeases>;

template <typename Team>
class LeaseTable {
 public:
  AGENTGPU_LANE explicit LeaseTable(const Shard& shard) : shard_(shard), state_(*shard.state) {}

  // Like `wanted` but for the run, since an answer need not name that. 0 if there is none.
  [[nodiscard]] AGENTGPU_LANE Ref find(const Lease& wanted) const {
    Ref ref = bucket(wanted);
    for (; ref != 0; ref = shard_.leases[ref].next) {
      const Lease& lease = shard_.leases[ref];
      if (lease.key == wanted.key && lease.space == wanted.space && lease.worker == wanted.worker &&
          lease.call == wanted.call && lease.index == wanted.index)
        break;
    }
    return ref;
  }

  [[nodiscard]] AGENTGPU_LANE bool has_room() const { return state_.leases < shard_.leases_max; }
  [[nodiscard]] AGENTGPU_LANE bool is_within_quota(Space space) const {
    return shard_.usage[space].leases < shard_.leases_max / shard_.tables.spaces[space].parts;
  }

  // The caller puts it on a list.
  [[nodiscard]] AGENTGPU_LANE Ref create(const Lease& lease) const {
    AGENTGPU_ASSERT(has_room() && lease.run != 0 && find(lease) == 0);
    Ref ref = state_.free_lease;
    if (ref != 0) {
      state_.free_lease = shard_.leases[ref].next;
    } else {
      ref = ++state_.used_leases;
    }
    Ref& head = bucket(lease);
    shard_.leases[ref] = lease;
    shard_.leases[ref].next = head;
    ++shard_.usage[lease.space].leases;
    ++state_.leases;
    return head = ref;
  }

  // The caller has taken it off its list.
  AGENTGPU_LANE void erase(Ref ref) const {
    Lease& lease = shard_.leases[ref];
    AGENTGPU_ASSERT(lease.run != 0 && state_.leases > 0);
    Ref* link = &bucket(lease);
    while (*link != ref) link = &shard_.leases[*link].next;
    *link = lease.next;
    --shard_.usage[lease.space].leases;
    --state_.leases;
    lease.run = 0;
    lease.next = state_.free_lease;
    state_.free_lease = ref;
  }

 private:
  [[nodiscard]] AGENTGPU_LANE Ref& bucket(const Lease& lease) const {
    const SessionTable<Team> table(shard_);
    const shm::Key mixed{table.hash(lease.key, lease.space) ^ lease.index,
                         uint64_t{lease.call} << 32 | lease.worker};
    const uint64_t hash = table.hash(mixed, lease.space);
    return shard_.lease_buckets[(hash & 0xFFFF'FFFF) * shard_.leases_max >> 32];
  }

  const Shard& shard_;
  State& state_;
};

}  // namespace agentgpu::device

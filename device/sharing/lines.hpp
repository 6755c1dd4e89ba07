// Where a claim waits. Claims that need the same amounts form a line, and only its leader competes. A leader
// is on the list of the amount that blocks it, so a tenant whose budget is all held doesn't hold up the
// others at a rate that they share. It is ready for another look when that amount has changed.
#pragma once

#include "device/sharing/claim_list.hpp"
#include "device/sharing/index.hpp"

namespace agentgpu::device {

template <typename Team>
class Lines {
 public:
  AGENTGPU_LANE explicit Lines(const Shard& shard) : shard_(shard), state_(shard.state->sharing) {}

  // 0 is none.
  AGENTGPU_LANE void make_ready(Ref ref) const {
    if (ref == 0 || links(ref).is_ready) return;
    links(ref).is_ready = state_.has_work = true;
    ready().insert(ref);
  }

  AGENTGPU_LANE void make_unready(const Claim& claim) const {
    if (claim.links().is_ready) ready().remove(claim.ref());
    claim.links().is_ready = false;
  }

  // Claims join oldest first.
  AGENTGPU_LANE void join(const Claim& claim) const {
    Ref& leader = SharingIndex(shard_).link_to_line(claim);
    const Ref ref = claim.ref();
    claim.links().leads_line = leader == 0;
    if (leader == 0) links(leader = ref).line = {ref, ref};
    const Ref last = links(leader).line.previous;
    claim.links().line = {last, leader};
    links(last).line.next = links(leader).line.previous = ref;
  }

  AGENTGPU_LANE void leave(const Claim& claim) const {
    const auto [previous, next] = claim.links().line;
    links(previous).line.next = next;
    links(next).line.previous = previous;
    if (!claim.links().leads_line) return;
    Ref& leader = SharingIndex(shard_).link_to_line(claim);
    AGENTGPU_ASSERT(leader == claim.ref());
    leader = claim.links().next_in_bucket;
    if (next == claim.ref()) return;
    links(next).next_in_bucket = leader;
    links(leader = next).leads_line = true;
    make_ready(next);
  }

  // Puts a leader on the lists of these needs' amounts, and takes it off all others.
  AGENTGPU_LANE void block_at(const Claim& claim, uint32_t needs) const {
    for (uint32_t changed = needs ^ claim.links().blocked_needs; changed != 0; changed &= changed - 1) {
      const uint32_t need = Team::lowest_bit(changed);
      const Amount amount = SharingIndex(shard_).amount_for(claim, need);
      // The list of an amount that is gone has no ends any more. Each claim that leaves alerts the next.
      ListEnds& ends = amount.exists() ? amount.links().blocked : state_.of_gone_amounts;
      const ClaimList<OfBlocked> list(shard_, ends, {shard_, claim.amount(need)});
      if (claim.is_blocked_at(need)) {
        const Ref next = list.remove(claim.ref());
        make_ready(amount.exists() ? ends.first : next);
      } else {
        list.insert(claim.ref());
      }
      if (amount.exists()) show_wanted(amount);
    }
    claim.links().blocked_needs = static_cast<uint8_t>(needs);
  }

 private:
  struct OfReady {
    AGENTGPU_LANE Links& operator()(Ref ref) const { return links_at<ClaimLinks>(shard, ref).ready; }
    const Shard& shard;
  };
  struct OfBlocked {
    AGENTGPU_LANE Links& operator()(Ref ref) const {
      const Claim claim(shard, ref);
      return claim.links().blocked[claim.need_of(run)];
    }
    const Shard& shard;
    uint64_t run;
  };

  [[nodiscard]] AGENTGPU_LANE ClaimLinks& links(Ref ref) const { return links_at<ClaimLinks>(shard_, ref); }
  [[nodiscard]] AGENTGPU_LANE ClaimList<OfReady> ready() const { return {shard_, state_.ready, {shard_}}; }

  AGENTGPU_LANE void show_wanted(const Amount& amount) const {
    int64_t wanted = 0;
    if (const Ref ref = amount.links().blocked.first; ref != 0) {
      const Claim first(shard_, ref);
      wanted = arithmetic::max<int64_t>(first.size(first.need_of(amount.session().run)), 1);
    }
    if (amount[amount_var::kWanted] == wanted) return;
    amount[amount_var::kWanted] = wanted;
    amount.report_change<Team>();
  }

  const Shard& shard_;
  SharingState& state_;
};

}  // namespace agentgpu::device

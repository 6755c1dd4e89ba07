// Finds an amount by its run, and a line of claims by the amounts that they need. Both are hash tables whose
// chains go through the sessions' records.
#pragma once

#include "device/sharing/views.hpp"

namespace agentgpu::device {

class SharingIndex {
 public:
  AGENTGPU_LANE explicit SharingIndex(const Shard& shard) : shard_(shard) {}

  // Another namespace's amount is none.
  [[nodiscard]] AGENTGPU_LANE Amount amount_for(const Claim& claim, uint32_t need) const {
    const Ref ref = claim.amount(need) != 0 ? link_to_amount(claim.amount(need)) : 0;
    return {shard_, ref != 0 && session_at(shard_, ref).space == claim.session().space ? ref : 0};
  }

  // The link that has the amount's ref. If it is not in the table, the link is 0, and may be given the ref.
  [[nodiscard]] AGENTGPU_LANE Ref& link_to_amount(uint64_t run) const {
    Ref* link = &bucket(0, run);
    while (*link != 0 && session_at(shard_, *link).run != run)
      link = &links_at<AmountLinks>(shard_, *link).next_in_bucket;
    return *link;
  }

  // Likewise for the claim that leads this one's line.
  [[nodiscard]] AGENTGPU_LANE Ref& link_to_line(const Claim& claim) const {
    uint64_t hash = claim.session().space;
    for (uint32_t need = 0; need < claim.need_count(); ++need) {
      if (claim.amount(need) != 0) hash = arithmetic::mix(hash ^ shard_.hash_seed.high) + claim.amount(need);
    }
    Ref* link = &bucket(1, hash);
    while (*link != 0 && !need_the_same(claim, Claim(shard_, *link)))
      link = &links_at<ClaimLinks>(shard_, *link).next_in_bucket;
    return *link;
  }

 private:
  [[nodiscard]] AGENTGPU_LANE Ref& bucket(uint32_t table, uint64_t key) const {
    const uint64_t hash = arithmetic::mix(key ^ shard_.hash_seed.low);
    return shard_.sharing_buckets[2 * ((hash >> 32) * shard_.bucket_count >> 32) + table];
  }

  static AGENTGPU_LANE bool need_the_same(const Claim& a, const Claim& b) {
    uint32_t need = arithmetic::max(a.need_count(), b.need_count());
    while (need > 0 && a.amount(need - 1) == b.amount(need - 1)) --need;
    return need == 0 && a.session().space == b.session().space;
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device

// A doubly linked list of claims, oldest first. `LinksOf` gives a member's links.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

template <typename LinksOf>
class ClaimList {
 public:
  AGENTGPU_LANE ClaimList(const Shard& shard, ListEnds& ends, LinksOf links_of)
      : shard_(shard), ends_(ends), links_of_(links_of) {}

  // Nearly every claim belongs close to one end, so the search goes from both.
  AGENTGPU_LANE void insert(Ref ref) const {
    Links place{ends_.last, 0};
    for (Ref front = ends_.first; place.previous != 0 && is_older(ref, place.previous);) {
      if (is_older(ref, front)) {
        place = {links_of_(front).previous, front};
        break;
      }
      front = links_of_(front).next;
      place = {links_of_(place.previous).previous, place.previous};
    }
    links_of_(ref) = place;
    after(place.previous) = ref;
    before(place.next) = ref;
  }

  // Returns the claim that came after it, or 0.
  AGENTGPU_LANE Ref remove(Ref ref) const {  // NOLINT(modernize-use-nodiscard)
    const Links place = links_of_(ref);
    before(place.next) = place.previous;
    return after(place.previous) = place.next;
  }

 private:
  [[nodiscard]] AGENTGPU_LANE bool is_older(Ref a, Ref b) const {
    return session_at(shard_, a).run < session_at(shard_, b).run;
  }
  [[nodiscard]] AGENTGPU_LANE Ref& after(Ref ref) const {
    return ref != 0 ? links_of_(ref).next : ends_.first;
  }
  [[nodiscard]] AGENTGPU_LANE Ref& before(Ref ref) const {
    return ref != 0 ? links_of_(ref).previous : ends_.last;
  }

  const Shard& shard_;
  ListEnds& ends_;
  LinksOf links_of_;
};

}  // namespace agentgpu::device

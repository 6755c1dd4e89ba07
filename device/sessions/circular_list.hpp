// Doubly linked circular lists, whose links are inside session records and leases.
#pragma once

#include "device/shard.hpp"

namespace agentgpu::device {

// Circular lists whose heads are in `Shard::lists`, and whose members' links are at `Members::at`.
// A list belongs to one lane at a time.
template <typename Members>
class CircularList {
 public:
  AGENTGPU_LANE explicit CircularList(const Shard& shard) : shard_(shard) {}

  [[nodiscard]] AGENTGPU_LANE Ref first(uint32_t list) const {
    const Ref ref = shard_.lists[list].next;
    return ref == kFirstListRef + list ? kNoRef : ref;
  }

  AGENTGPU_LANE void append(uint32_t list, Ref ref) const { append(list, ref, ref); }

  AGENTGPU_LANE void remove(Ref ref) const {
    const Links own = links(ref);
    AGENTGPU_ASSERT(links(own.previous).next == ref && links(own.next).previous == ref);
    links(own.previous).next = own.next;
    links(own.next).previous = own.previous;
  }

  // In constant time. `from` is not empty.
  AGENTGPU_LANE void move_all(uint32_t from, uint32_t to) const {
    AGENTGPU_ASSERT(first(from) != kNoRef);
    const Links ends = shard_.lists[from];
    shard_.lists[from] = {kFirstListRef + from, kFirstListRef + from};
    append(to, ends.next, ends.previous);
  }

 private:
  [[nodiscard]] AGENTGPU_LANE Links& links(Ref ref) const {
    return ref >= kFirstListRef ? shard_.lists[ref - kFirstListRef] : Members::at(shard_, ref);
  }

  AGENTGPU_LANE void append(uint32_t list, Ref first_ref, Ref last_ref) const {
    Links& head = shard_.lists[list];
    links(first_ref).previous = head.previous;
    links(last_ref).next = kFirstListRef + list;
    links(head.previous).next = first_ref;
    head.previous = last_ref;
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device

// The lists that a session can be on: its owner's undelivered notices, or the finals waiting to be
// forgotten. A list belongs to one lane at a time, so a parallel phase leaves a chore for later.
#pragma once

#include "device/session_table.hpp"

namespace agentgpu::device {

template <typename Team>
class Lists {
 public:
  AGENTGPU_LANE explicit Lists(const Shard& shard) : shard_(shard) {}

  [[nodiscard]] AGENTGPU_LANE Ref first(uint32_t list) const {
    const Ref ref = shard_.lists[list].next;
    return ref == kFirstListRef + list ? kNoRef : ref;
  }

  AGENTGPU_LANE void remove(Session& session) const {
    links(session.links.previous).next = session.links.next;
    links(session.links.next).previous = session.links.previous;
    session.clear(Session::kLinked);
  }

  AGENTGPU_LANE void leave_chore(Ref ref) const {
    shard_.scratch->chores[Team::add(shard_.state->chore_count, 1U)] = ref;
  }

  // One lane only, as is everything below.
  AGENTGPU_LANE void do_chores() const {
    State& state = *shard_.state;
    if (state.chore_count == 0) return;
    for (uint32_t i = 0; i < state.chore_count; ++i) relist(shard_.scratch->chores[i]);
    state.chore_count = 0;
    note_next_expiry();
  }

  // Hands a departed client's notices over in constant time; `drop_orphans` works them off.
  AGENTGPU_LANE void orphan(uint32_t port) const {
    if (first(port) == kNoRef) return;
    const Links ends = shard_.lists[port];
    shard_.lists[port] = {kFirstListRef + port, kFirstListRef + port};
    append(kOrphansList, ends.next, ends.previous);
    shard_.state->has_orphans = true;
  }

  AGENTGPU_LANE void drop_orphans(uint32_t most) const {
    for (uint32_t i = 0; i < most && first(kOrphansList) != kNoRef; ++i) relist(first(kOrphansList));
    shard_.state->has_orphans = first(kOrphansList) != kNoRef;
    note_next_expiry();
  }

  // Forgets up to `most` final sessions whose time ends by `until_ns`, oldest first. Returns how many.
  [[nodiscard]] AGENTGPU_LANE uint32_t forget_finals(uint32_t most, int64_t until_ns) const {
    const SessionTable<Team> table(shard_);
    uint32_t count = 0;
    for (Ref ref = first(kFinalsList); count < most && ref != kNoRef; ++count, ref = first(kFinalsList)) {
      Session& session = session_at(shard_, ref);
      if (session.timeout_ns > until_ns) break;
      remove(session);
      table.erase(table.hash(session.key), ref);
    }
    note_next_expiry();
    return count;
  }

 private:
  [[nodiscard]] AGENTGPU_LANE Links& links(Ref ref) const {
    return ref >= kFirstListRef ? shard_.lists[ref - kFirstListRef] : session_at(shard_, ref).links;
  }

  AGENTGPU_LANE void append(uint32_t list, Ref first_ref, Ref last_ref) const {
    Links& head = shard_.lists[list];
    links(first_ref).previous = head.previous;
    links(last_ref).next = kFirstListRef + list;
    links(head.previous).next = first_ref;
    head.previous = last_ref;
  }

  // Puts a session where its flags say. A result that is still owed does not age or give way.
  AGENTGPU_LANE void relist(Ref ref) const {
    Session& session = session_at(shard_, ref);
    if (session.is(Session::kLinked)) remove(session);
    if (session.is(Session::kOwesNotice) && !has_owner(shard_, session)) session.clear(Session::kOwesNotice);
    if (session.is(Session::kOwesNotice)) {
      append(port_of(session.owner), ref, ref);
    } else if (session.is(Session::kFinal) && !session.is(Session::kKeep)) {
      session.timeout_ns = arithmetic::add(shard_.state->now_ns, shard_.retention_ns);
      append(kFinalsList, ref, ref);
    } else {
      return;
    }
    session.set(Session::kLinked);
  }

  AGENTGPU_LANE void note_next_expiry() const {
    const Ref oldest = first(kFinalsList);
    shard_.state->next_expiry_ns = oldest == kNoRef ? kNever : session_at(shard_, oldest).timeout_ns;
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device

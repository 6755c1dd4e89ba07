// The lists that a session can be on: its owner's undelivered notices, or the finals waiting to be
// forgotten. A list belongs to one lane at a time, so a parallel section defers its updates.
#pragma once

#include "device/sessions/circular_list.hpp"
#include "device/sessions/session_table.hpp"

namespace agentgpu::device {

template <typename Team>
class SessionLists {
 public:
  AGENTGPU_LANE explicit SessionLists(const Shard& shard) : shard_(shard) {}

  [[nodiscard]] AGENTGPU_LANE Ref first(uint32_t list) const { return Linked(shard_).first(list); }

  AGENTGPU_LANE void remove(Ref ref) const {
    AGENTGPU_ASSERT(session_at(shard_, ref).is(Session::kLinked));
    Linked(shard_).remove(ref);
    session_at(shard_, ref).clear(Session::kLinked);
  }

  AGENTGPU_LANE void append(uint32_t list, Ref ref) const {
    AGENTGPU_ASSERT(!session_at(shard_, ref).is(Session::kLinked | Session::kHasWaiter));
    Linked(shard_).append(list, ref);
    session_at(shard_, ref).set(Session::kLinked);
  }

  AGENTGPU_LANE void defer_update(Ref ref) const {
    next_in<Team>(shard_.scratch->list_updates, shard_.state->list_update_count) = ref;
  }

  // One lane only, as is everything below.
  AGENTGPU_LANE void apply_updates() const {
    State& state = *shard_.state;
    if (state.list_update_count == 0) return;
    for (uint32_t i = 0; i < state.list_update_count; ++i) relist(shard_.scratch->list_updates[i]);
    state.list_update_count = 0;
    note_next_expiry();
  }

  // Hands a departed client's notices over in constant time; `drop_orphans` works them off.
  AGENTGPU_LANE void orphan(uint32_t port) const {
    if (first(port) == kNoRef) return;
    Linked(shard_).move_all(port, kOrphansList);
    shard_.state->has_orphaned_notices = true;
  }

  AGENTGPU_LANE void drop_orphans(uint32_t most) const {
    for (uint32_t i = 0; i < most && first(kOrphansList) != kNoRef; ++i) {
      ChangeLogWriter<Team>(shard_).note_image(first(kOrphansList));
      relist(first(kOrphansList));
    }
    shard_.state->has_orphaned_notices = first(kOrphansList) != kNoRef;
    note_next_expiry();
  }

  // Forgets up to `most` final sessions whose time ends by `until_ns`, oldest first. Returns how many.
  [[nodiscard]] AGENTGPU_LANE uint32_t forget_finals(uint32_t most, int64_t until_ns) const {
    const SessionTable<Team> table(shard_);
    uint32_t count = 0;
    for (Ref ref = first(kFinalsList); count < most && ref != kNoRef; ++count, ref = first(kFinalsList)) {
      Session& session = session_at(shard_, ref);
      AGENTGPU_ASSERT(session.is(Session::kFinal) && session.is(Session::kAging));
      if (session.timeout_ns > until_ns) break;
      remove(ref);
      table.erase(table.hash(session.key, session.space), ref);
    }
    note_next_expiry();
    return count;
  }

  // Puts a session where its flags say. A result that is still owed does not age or give way.
  AGENTGPU_LANE void relist(Ref ref) const {
    Session& session = session_at(shard_, ref);
    if (session.is(Session::kLinked)) remove(ref);
    if (session.is(Session::kOwesNotice) && !is_served(shard_, session.owner))
      session.clear(Session::kOwesNotice);
    if (session.is(Session::kOwesNotice)) {
      append(port_of(session.owner), ref);
    } else if (session.is(Session::kFinal) && !session.is(Session::kKeep)) {
      if (!session.is(Session::kAging)) --shard_.usage[session.space].sessions;
      session.set(Session::kAging);
      session.timeout_ns = arithmetic::add(shard_.state->now_ns, shard_.retention_ns);
      append(kFinalsList, ref);
    }
  }

  AGENTGPU_LANE void note_next_expiry() const {
    const Ref oldest = first(kFinalsList);
    shard_.state->next_expiry_ns = oldest == kNoRef ? kNever : session_at(shard_, oldest).timeout_ns;
  }

 private:
  struct OfSessions {
    static AGENTGPU_LANE Links& at(const Shard& shard, Ref ref) { return extras_at(shard, ref).links; }
  };
  using Linked = CircularList<OfSessions>;

  const Shard& shard_;
};

}  // namespace agentgpu::device

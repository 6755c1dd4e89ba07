#include "device/host/restorer.hpp"

#include <algorithm>
#include <string>

#include "device/queues/queues.hpp"
#include "device/sessions/session_lists.hpp"
#include "device/sessions/timer_tree.hpp"
#include "device/sharing/sharing.hpp"

namespace agentgpu::device {

void Restorer::throw_full(uint32_t most, std::string_view what) const {
  const std::string where =
      shard_.shards > 1 ? " in one of " + std::to_string(shard_.shards) + " shards" : "";
  throw std::length_error("the journal needs room for more than " + std::to_string(most) + " " +
                          std::string(what) + where + "; raise --max-sessions");
}

template <typename Visit>
void Restorer::each_session(Visit visit) {
  constexpr uint32_t kLead = 16;
  for (uint32_t pool = 0; pool < kPools; ++pool) {
    const uint32_t used = shard_.state->used_count[pool];
    for (uint32_t slot = 0; slot < used; ++slot) {
      const Ref ref = pool << shard_.slot_bits | slot;
      if (slot + kLead < used) table_.prefetch_header(session_at(shard_, ref + kLead));
      if (session_at(shard_, ref).is(Session::kLive)) visit(ref);
    }
  }
}

// None for a session that can't give way. An owner that is dismissed may still come for its result.
std::optional<int64_t> Restorer::expiry_of(const Session& session) {
  if (!session.is(Session::kFinal) || session.is(Session::kKeep | Session::kOwesNotice)) return std::nullopt;
  return session.is(Session::kAging) ? session.timeout_ns : kNever;
}

void Restorer::offer_up(Ref ref) {
  if (const auto expiry_ns = expiry_of(session_at(shard_, ref))) oldest_finals_.emplace(*expiry_ns, ref);
}

bool Restorer::make_room_for(const Session& newcomer) {
  if (gone_.empty()) each_session([&](Ref ref) { offer_up(ref); });
  AGENTGPU_ASSERT(is_full());
  const std::optional<int64_t> expiry_ns = expiry_of(newcomer);
  if (expiry_ns && (oldest_finals_.empty() || *expiry_ns <= oldest_finals_.top().first)) {
    gone_.emplace(newcomer.key.low, newcomer.key.high, newcomer.space);
    return false;
  }
  if (oldest_finals_.empty()) throw_full(shard_.sessions_max, "sessions");
  const Ref ref = oldest_finals_.top().second;
  oldest_finals_.pop();
  const Session& oldest = session_at(shard_, ref);
  AGENTGPU_ASSERT(expiry_of(oldest).has_value());
  gone_.emplace(oldest.key.low, oldest.key.high, oldest.space);
  last_settings_ = 0;
  table_.free(hash(oldest.key, oldest.space), ref);
  return true;
}

void Restorer::put_words(Session& session, std::span<const int64_t> words) {
  const StateEntry state = shard_.tables.states[session.state];  // A copy, which no store can change.
  if (state.first_state != layout_of_) learn_layout(state, session);
  int64_t* const own = session.words();
  const size_t own_count = words.size() - state.setting_count;
  for (size_t i = 0; i < state.var_count; ++i) own[i] = words[var_places_[i]];
  for (size_t i = state.var_count; i < own_count; ++i) own[i] = words[i + state.setting_count];
  if (state.setting_count > 0) session.settings = share_settings(state.setting_count, words);
}

void Restorer::learn_layout(const StateEntry& state, const Session& session) {
  layout_of_ = state.first_state;
  const VersionEntry& version = version_of(shard_, session);
  for (uint32_t i = 0; i < version.declared_count(); ++i) {
    const VarEntry var = shard_.tables.vars[version.first_var + i];
    (var.is_setting ? setting_places_ : var_places_)[var.word] = static_cast<uint8_t>(i);
  }
}

// Most sessions have the settings of the one before, so those are tried before a block is made.
SettingsRef Restorer::share_settings(uint32_t count, std::span<const int64_t> words) {
  if (last_settings_ != 0 && settings_block(shard_.pools, last_settings_).count == count) {
    SettingsBlock& last = settings_block(shard_.pools, last_settings_);
    int64_t differences = 0;
    for (uint32_t i = 0; i < count; ++i) differences |= last.values()[i] ^ words[setting_places_[i]];
    if (differences == 0) {
      ++last.users;
      return last_settings_;
    }
  }
  const SharedSettings<CpuTeam> shared(shard_);
  const SettingsRef own = shared.create(count);
  for (uint32_t i = 0; i < count; ++i)
    settings_block(shard_.pools, own).values()[i] = words[setting_places_[i]];
  return last_settings_ = shared.share(own);
}

void Restorer::list_evicted(std::vector<Erasure>& to) const {
  for (const auto& [low, high, space] : gone_) to.push_back({{low, high}, space});
}

void Restorer::put(const Lease& lease) {
  const LeaseTable<CpuTeam> table(shard_);
  if (const Ref ref = table.find(lease)) table.erase(ref);
  if (lease.run == 0) return;
  if (!table.has_room()) throw_full(shard_.leases_max, "calls that workers hold");
  static_cast<void>(table.create(lease));
}

void Restorer::attach(Space space, const RingPositions& progress, uint32_t decision_head,
                      std::span<shm::Segment> outboxes) {
  shm::Segment& outbox = outboxes[shard_.number];
  outbox.inputs.tail = outbox.inputs.head = progress.input_head;
  outbox.decisions.tail = progress.decision_tail;
  outbox.decisions.head = decision_head;
  if (Engine::Client& client = engine_.clients_[port_of(progress.handle)]; client.handle == 0) {
    const Memory shared = engine_.share_segments(outboxes);
    client = {shared, shared, engine_.new_waiting_rings(), progress.handle, space};
  }
  note_handle(progress.handle);

  Port& port = shard_.ports[port_of(progress.handle)];
  AGENTGPU_ASSERT(port.handle == 0 && progress.span == 0);
  AGENTGPU_ASSERT(progress.decision_tail - decision_head <= limits::kDecisionSlots);
  port.handle = port.attached_handle = progress.handle;
  port.input_head = progress.input_head;
  port.decision_head = decision_head;
  port.decision_tail = port.published_tail = progress.decision_tail;
  port.queue = progress.queue;
  port.capacity = progress.capacity;
  port.space = space;
}

void Restorer::return_copies() {
  each_session([&](Ref ref) { return_copies(ref); });
}

void Restorer::return_copies(Ref ref) {
  Session& session = session_at(shard_, ref);
  const StateEntry& state = shard_.tables.states[session.state];
  if (state.queue == 0) return;
  Lease lease{};
  lease.key = session.key;
  lease.space = session.space;
  lease.run = session.run;
  lease.call = session.call;
  lease.worker = 1;
  const uint16_t handed_out = queue_place_at(shard_, ref).next_copy;
  for (; lease.index < handed_out; ++lease.index) {
    if (!is_answered(session, state, lease.index)) put(lease);
  }
}

void Restorer::finish(int64_t now_ns, int64_t host_ns, uint64_t last_run) {
  State& state = *shard_.state;
  shard_.clock_offset_ns = now_ns - host_ns;
  state.now_ns = now_ns;
  state.last_run = std::max(state.last_run, last_run + shard_.number);

  AGENTGPU_ASSERT(state.sessions <= shard_.sessions_max && state.round == 0);
  std::vector<Ref> finals;
  std::vector<Ref> sharers;
  each_session([&](Ref ref) {
    finish_session(ref, finals);
    const Session& session = session_at(shard_, ref);
    if (shm::is_shared(session.key) && !session.is(Session::kFinal) &&
        version_of(shard_, session).role != Role::kNone)
      sharers.push_back(ref);
  });
  finish_finals(finals);
  finish_sharers(sharers);
  for (Ref ref = 1; ref <= state.used_leases; ++ref) {
    if (shard_.leases[ref].run != 0) finish_lease(ref);
  }
  shard_.counters->census.versions =
      shard_.census_counts->versions;  // The host may look before the first round.
}

void Restorer::finish_session(Ref ref, std::vector<Ref>& finals) {
  Session& session = session_at(shard_, ref);
  AGENTGPU_ASSERT(find(session.key, session.space, hash(session.key, session.space)) == ref);
  AGENTGPU_ASSERT(shm::shard_of(session.key, shard_.shards) == shard_.number);
  AGENTGPU_ASSERT(!session.is(Session::kLinked | Session::kQueued | Session::kHasWaiter));
  AGENTGPU_ASSERT(session.pending <= session.count);
  note_handle(session.owner);
  if (shard_.ports[port_of(session.owner)].space != session.space && is_served(shard_, session.owner))
    session.owner = 0;
  if (!is_served(shard_, session.owner)) session.clear(Session::kOwesNotice);
  if (!session.is(Session::kAging)) ++shard_.usage[session.space].sessions;
  const Census<CpuTeam> census(shard_);
  census.count_open(session);
  census.count_timer(kNever, session.due_ns());
  if (session.is(Session::kFinal)) census.count_final(session);

  if (session.is(Session::kOwesNotice)) {
    SessionLists<CpuTeam>(shard_).relist(ref);
  } else if (session.is(Session::kFinal) && !session.is(Session::kKeep)) {
    finals.push_back(ref);
  }
  if (session.due_ns() != kNever) TimerTree<CpuTeam>(shard_).arm(ref, session.due_ns());
  if (shard_.tables.states[session.state].queue != 0) {
    Queues<CpuTeam>(shard_).enqueue(ref, queue_place_at(shard_, ref).next_copy);
  }
}

// Oldest first. None stays longer than a new one would, in case the retention time has been shortened.
void Restorer::finish_finals(std::vector<Ref>& finals) {
  const SessionLists<CpuTeam> lists(shard_);
  const int64_t latest_ns = arithmetic::add(shard_.state->now_ns, shard_.retention_ns);
  std::vector<std::pair<int64_t, Ref>> by_age;
  by_age.reserve(finals.size());
  for (const Ref ref : finals) {
    const Session& session = session_at(shard_, ref);
    by_age.emplace_back(session.is(Session::kAging) ? std::min(session.timeout_ns, latest_ns) : latest_ns,
                        ref);
  }
  std::ranges::sort(by_age);
  for (const auto& [expiry_ns, ref] : by_age) {
    lists.relist(ref);
    session_at(shard_, ref).timeout_ns = expiry_ns;
  }
  lists.note_next_expiry();
}

void Restorer::finish_sharers(std::vector<Ref>& sharers) {
  static_assert(Role::kAmount < Role::kClaim);
  std::ranges::sort(sharers, {}, [&](Ref ref) {
    return std::pair(version_of(shard_, session(ref)).role, session(ref).run);
  });
  for (const Ref ref : sharers) Sharing<CpuTeam>(shard_).restore(session(ref));
}

// A lease is of its worker's queue or, if that has gone, of the call that still waits for it. If none does,
// the scheduler must be the one to end it, so that the journal hears of that.
void Restorer::finish_lease(Ref ref) {
  const Queues<CpuTeam> queues(shard_);
  Lease& lease = shard_.leases[ref];
  note_handle(lease.worker);
  if (is_served(shard_, lease.worker)) {
    const Port& worker = shard_.ports[port_of(lease.worker)];
    lease.queue = worker.queue;
    if (worker.space != lease.space || worker.queue == 0) return LeaseTable<CpuTeam>(shard_).erase(ref);
  } else {
    const Session* const session = queues.awaiting(lease);
    lease.queue = session != nullptr ? shard_.tables.states[session->state].queue : 0;
  }
  queues.place(ref);
}

}  // namespace agentgpu::device

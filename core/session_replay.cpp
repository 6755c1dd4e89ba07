#include "core/session_replay.hpp"

#include <bit>

namespace agentgpu::core {
namespace {

using namespace record;  // NOLINT(google-build-using-namespace): the fields' names.
using device::Session;
using SessionFields = std::array<int64_t, kSessionFields>;

// An entry's session is fetched this many entries ahead, and its bucket twice as many.
constexpr size_t kLead = 16;

// Checks all that the scheduler relies on.
Session session_of(const SessionFields& fields, const Definitions::State& state, const Clock& clock) {
  Session session{};
  session.space = state.space;
  session.state = state.number;
  session.run = clock.last_run - static_cast<uint64_t>(fields[kRunsAgo]);
  session.seq = fields[kSeq];
  session.opened_ns = clock.now_ns - narrow<int64_t>(fields[kAgeNs], clock.now_ns);
  session.timeout_ns = to_due(fields[kTimeout], clock.now_ns);
  session.deadline_ns = to_due(fields[kDeadline], clock.now_ns);
  session.call = static_cast<uint32_t>(fields[kCall]);
  session.history = static_cast<uint32_t>(fields[kHistory]);
  session.owner = static_cast<uint32_t>(fields[kOwner]);
  session.owner_tag = static_cast<uint32_t>(fields[kOwnerTag]);
  session.count = narrow<uint16_t>(fields[kCount], limits::kCopies);
  session.pending = narrow<uint16_t>(fields[kPending], session.count);
  session.fault = kFaults[narrow<size_t>(fields[kFault], kFaults.size() - 1)];
  session.set(Session::kLive | (fields[kFlags] & kStoredFlags));

  require(fields[kWords] == device::words_in_use(state.entry, session.count) &&
              fields[kWords] <= state.words_max && session.is(Session::kFinal) == state.entry.is_final,
          "a session does not fit its program");
  const bool may_age = state.entry.is_final && !session.is(Session::kKeep | Session::kOwesNotice);
  require(session.run != 0 && session.timeout_ns >= 0 && session.deadline_ns >= 0 &&
              (may_age || !session.is(Session::kAging)),
          "a session contradicts itself");
  return session;
}

}  // namespace

SessionReplay::SessionReplay(const Definitions& definitions, device::Restorer& restorer, Tolerance& tolerance,
                             uint64_t erasures)
    : definitions_(definitions),
      restorer_(restorer),
      tolerance_(tolerance),
      tombstones_(std::bit_ceil(erasures + erasures / 2 + 1)) {}

void SessionReplay::apply(std::string_view body) {
  list_entries(body);
  for (size_t i = entries_.size() + 2 * kLead; i-- > 0;) {
    if (i >= 2 * kLead) {
      const uint64_t hash = entries_[i - 2 * kLead].hash;
      restorer_.prefetch_bucket(hash);
      __builtin_prefetch(&tombstones_[hash & (tombstones_.size() - 1)]);
    }
    if (i - kLead < entries_.size()) restorer_.prefetch_session(entries_[i - kLead].hash);
    if (i < entries_.size()) tolerance_.attempt([&] { apply(entries_[i]); });
  }
}

void SessionReplay::list_entries(std::string_view body) {
  entries_.clear();
  clocks_.assign(1, {});
  tolerance_.each_record(body, [&](Fields& fields) {
    if (fields.kind() == Kind::kClock) clocks_.push_back(Clock::from(fields));
    if (fields.kind() != Kind::kSession && fields.kind() != Kind::kErasure) return;
    const auto [key, stored_space] = fields.key();
    const device::Space space = definitions_.space(stored_space);
    const std::string_view key_text =
        fields.kind() == Kind::kSession ? fields.short_text() : std::string_view();
    require(key_text.size() <= limits::kKeyBytes, "a key is too long");
    entries_.push_back({fields, key, key_text, restorer_.hash(key, space),
                        static_cast<uint32_t>(clocks_.size() - 1), space});
  });
}

void SessionReplay::apply(Entry& entry) {
  Tombstone& tombstone = tombstone_for(entry);
  if (entry.fields.kind() == Kind::kErasure) tombstone = {entry.key, entry.space, true};
  if (tombstone.is_set) return;
  const device::Ref ref = restorer_.find(entry.key, entry.space, entry.hash);
  if (ref == device::kNoRef) return restore(entry);
  if (!entry.key_text.empty() && restorer_.name(ref, entry.key_text))
    image_sizes_.bytes += entry.key_text.size();
}

void SessionReplay::restore(Entry& entry) {
  const size_t record_bytes = kHeadBytes + kKeyBytes + 1 + entry.key_text.size() + entry.fields.rest().size();
  const auto fields = entry.fields.numbers<kSessionFields>();
  const Definitions::State& state = definitions_.state(fields[kState], entry.space);
  Session session = session_of(fields, state, clocks_[entry.clock]);
  session.key = entry.key;
  const auto next_copy = narrow<uint32_t>(fields[kNextCopy], session.count);
  const device::Ref ref = restorer_.create(session, entry.hash, state.pool, next_copy, [&](int64_t* words) {
    entry.fields.read({words, static_cast<size_t>(fields[kWords])});
  });
  if (!entry.key_text.empty()) restorer_.name(ref, entry.key_text);
  image_sizes_.add(record_bytes);
}

// Its own, or the free one where that belongs.
SessionReplay::Tombstone& SessionReplay::tombstone_for(const Entry& entry) {
  for (uint64_t at = entry.hash;; ++at) {
    Tombstone& tombstone = tombstones_[at & (tombstones_.size() - 1)];
    if (!tombstone.is_set || (tombstone.key == entry.key && tombstone.space == entry.space)) return tombstone;
  }
}

}  // namespace agentgpu::core

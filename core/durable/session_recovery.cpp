#include "core/durable/session_recovery.hpp"

namespace agentgpu::core {
namespace {

using namespace record;  // NOLINT(google-build-using-namespace): the fields' names.
using device::Session;
using SessionFields = std::array<int64_t, kSessionFields>;

// Entries whose buckets, and then whose sessions, are fetched together.
constexpr size_t kStrip = 32;

// Checks all that the scheduler relies on.
void fill(Session& session, const SessionFields& fields, const Definitions::State& state,
          const Clock& clock) {
  session.space = state.space;
  session.state = state.number;
  session.run = clock.last_run - static_cast<uint64_t>(fields[kRunsAgo]);
  session.opened_ns = clock.now_ns - narrow<int64_t>(fields[kAgeNs], clock.now_ns);
  session.timeout_ns = to_due(fields[kTimeout], clock.now_ns);
  session.deadline_ns = to_due(fields[kDeadline], clock.now_ns);
  session.call = static_cast<uint32_t>(fields[kCall]);
  session.history = static_cast<uint32_t>(fields[kHistory]);
  session.owner = static_cast<uint32_t>(fields[kOwner]);
  session.count = narrow<uint16_t>(fields[kCount], limits::kCopies);
  session.pending = narrow<uint16_t>(fields[kPending], session.count);
  session.fault = kFaults[narrow<size_t>(fields[kFault], kFaults.size() - 1)];
  session.flags = static_cast<uint16_t>(fields[kFlags] & kStoredFlags);

  const uint32_t words = device::words_in_use(state.entry, session.count);
  require(fields[kWords] == words + state.entry.setting_count && words <= state.words_max &&
              session.is(Session::kFinal) == state.entry.is_final,
          "a session does not fit its program");
  const bool may_age = state.entry.is_final && !session.is(Session::kKeep | Session::kOwesNotice);
  require(session.run != 0 && session.timeout_ns >= 0 && session.deadline_ns >= 0 &&
              (may_age || !session.is(Session::kAging)),
          "a session contradicts itself");
}

}  // namespace

SessionRecovery::SessionRecovery(const Definitions& definitions, device::Restorers& restorers,
                                 BadRecordPolicy& bad_records, uint64_t sessions, uint64_t erasures)
    : definitions_(definitions), restorers_(restorers), bad_records_(bad_records), erased_(erasures) {
  restored_.reserve(sessions);
}

void SessionRecovery::apply(std::string_view body, size_t block) {
  list_entries(body, block);
  for (std::span<Entry> rest = entries_; !rest.empty();) {
    const std::span<Entry> strip = rest.last(std::min(rest.size(), kStrip));
    rest = rest.first(rest.size() - strip.size());
    prefetch(strip);
    for (size_t i = strip.size(); i-- > 0;) bad_records_.attempt([&] { apply(strip[i]); });
  }
  if (body.starts_with(static_cast<char>(Kind::kStart))) forget_places();
}

// Separate tight loops: a first touch walks the page tables, and walks overlap only if they are issued close
// together.
void SessionRecovery::prefetch(std::span<const Entry> strip) const {
  for (const Entry& entry : strip) entry.restorer->prefetch_bucket(entry.hash);
  for (const Entry& entry : strip) {
    if (entry.record.kind() == Kind::kErasure || erased_.may_contain(entry.hash))
      erased_.prefetch(entry.hash);
  }
  std::array<const Session*, kStrip> found;
  size_t count = 0;
  for (const Entry& entry : strip) {
    found[count] = entry.restorer->guess(entry.hash);
    count += found[count] != nullptr ? 1 : 0;
  }
  for (const Session* session : std::span(found).first(count)) restorers_.front().prefetch_header(*session);
}

void SessionRecovery::list_entries(std::string_view body, size_t block) {
  entries_.clear();
  clocks_.assign(1, {});
  bad_records_.each_record(body, [&](Decoder& record) {
    if (record.kind() == Kind::kClock) clocks_.push_back(Clock::from(record));
    uint32_t place = 0;
    std::string_view key_text;
    if (record.kind() == Kind::kSession) {
      place = record.place();
      key_text = record.short_text();
      if (key_text.empty() && settled_.contains(place)) return;
      require(key_text.size() <= limits::kKeyBytes, "a key is too long");
    } else if (record.kind() != Kind::kErasure) {
      return;
    }
    const auto [key, stored_space] = record.key();
    const device::Space space = definitions_.space(stored_space);
    device::Restorer& restorer = restorers_.of(key);
    entries_.push_back({record, key, key_text, &restorer, restorer.hash(key, space),
                        position_of(record, body, block), place, static_cast<uint32_t>(clocks_.size() - 1),
                        space});
  });
}

void SessionRecovery::apply(Entry& entry) {
  if (entry.record.kind() == Kind::kErasure) return erased_.insert(entry.key, entry.space, entry.hash);
  if (!erased_.contains(entry.key, entry.space, entry.hash) &&
      !entry.restorer->was_evicted(entry.key, entry.space)) {
    device::Ref ref = entry.restorer->find(entry.key, entry.space, entry.hash);
    if (ref == device::kNoRef) ref = restore(entry);
    if (ref != device::kNoRef && !entry.key_text.empty() && entry.restorer->name(ref, entry.key_text))
      image_sizes_.bytes += entry.key_text.size();
  }
  settled_.insert(entry.place);
}

// Returns `kNoRef` if the table is full and this session is the one to be evicted.
device::Ref SessionRecovery::restore(Entry& entry) {
  AGENTGPU_ASSERT(entry.clock < clocks_.size());
  const size_t record_bytes = kHeadBytes + sizeof entry.place + 1 + kKeyBytes + entry.record.rest().size();
  const auto fields = entry.record.numbers<kSessionFields>();
  const Definitions::State& state = definitions_.state(fields[kState], entry.space);
  const auto fill_header = [&](Session& session) {
    fill(session, fields, state, clocks_[entry.clock]);
    session.key = entry.key;
  };
  if (entry.restorer->is_full()) [[unlikely]] {
    Session newcomer{};
    fill_header(newcomer);
    if (!entry.restorer->make_room_for(newcomer)) return device::kNoRef;
  }
  const device::Ref ref =
      entry.restorer->create(entry.hash, state.pool, [&](Session& session, device::SessionExtras& extras) {
        fill_header(session);
        extras.seq = fields[kSeq];
        extras.owner_tag = static_cast<uint32_t>(fields[kOwnerTag]);
        std::array<int64_t, device::kSessionWordsMax> room;
        const std::span words = std::span(room).first(fields[kWords]);
        entry.record.read(words);
        entry.restorer->put_words(session, words);
        return narrow<uint16_t>(fields[kNextCopy], session.count);
      });
  image_sizes_.add(record_bytes);
  restored_.push_back({entry.position, entry.restorer->session(ref).run, ref,
                       static_cast<uint16_t>(entry.restorer - restorers_.data())});
  return ref;
}

}  // namespace agentgpu::core

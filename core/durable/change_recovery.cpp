#include "core/durable/change_recovery.hpp"

#include "shm/mapping.hpp"

namespace agentgpu::core {

ChangeRecovery::ChangeRecovery(const Definitions& definitions, device::Restorers& restorers,
                               BadRecordPolicy& bad_records, std::span<const RestoredSession> restored)
    : definitions_(definitions),
      restorers_(restorers),
      bad_records_(bad_records),
      index_size_(2 * restored.size() + 1),
      index_(shm::map_private(index_size_ * sizeof(Entry))),
      unindexed_(restored) {}

void ChangeRecovery::apply(std::span<Decoder> records, std::string_view body, size_t block) {
  clock_ = {};
  shapes_.clear();
  plans_.clear();
  for (Decoder& record : records) {
    bad_records_.attempt([&] {
      if (record.kind() == record::Kind::kClock) clock_ = Clock::from(record);
      if (record.kind() == record::Kind::kShape) add_shape(record);
      if (record.kind() != record::Kind::kChanges) return;
      record.prefetch_start();
      index_sessions_before(position_of(record, body, block));
      apply_changes(record);
    });
  }
}

// A bad one keeps its number, so that no later change gets the wrong shape.
void ChangeRecovery::add_shape(const Decoder& record) {
  plans_.emplace_back();
  shapes_.emplace_back();
  shapes_.back() = Shape::from(record);
  plans_.back() = plan_for(shapes_.back());
}

// It is no error if there is none: the version may have been freed, and the step that ends a session is
// followed by its whole record.
ChangeRecovery::Plan ChangeRecovery::plan_for(const Shape& shape) const {
  using device::Session;
  const Definitions::State* const from = definitions_.find_state(shape.from_state);
  const Definitions::State* const to = definitions_.find_state(shape.to_state);
  if (from == nullptr || to == nullptr || from->entry.first_state != to->entry.first_state ||
      from->entry.is_final || to->entry.is_final || (from != to && !shape.enters) ||
      (shape.flags & (Session::kFinal | Session::kAging)) != 0)
    return {};
  Plan plan{to, from->number};
  const std::span<const device::VarEntry> declared = definitions_.vars_of(*to);
  for (size_t i = 0; i < shape.vars.size(); ++i) {
    const auto number = static_cast<uint64_t>(shape.vars[i]);
    if (number >= declared.size() || declared[number].is_setting) return {};
    plan.words[i] = declared[number].word;
  }
  return plan;
}

void ChangeRecovery::index_sessions_before(Position position) {
  constexpr size_t kLead = 16;
  for (size_t count = unindexed_.size(); count > 0 && unindexed_.back().position < position; --count) {
    if (count > kLead) __builtin_prefetch(&index()[home(unindexed_[count - 1 - kLead].run)]);
    const RestoredSession& session = unindexed_.back();
    entry_for(session.run) = {session.run, session.ref, session.shard, false};
    unindexed_ = unindexed_.first(count - 1);
  }
}

void ChangeRecovery::apply_changes(Decoder& record) {
  while (!record.rest().empty()) {
    size_t count = 0;
    for (; count < kStrip && !record.rest().empty(); ++count) {
      record.prefetch_ahead();
      strip_[count].read(record, shapes_);
    }
    apply_strip(std::span(strip_).first(count));
  }
}

// Separate tight loops, so that the cache misses of each overlap.
void ChangeRecovery::apply_strip(std::span<const StoredChange> strip) {
  struct Found {
    const StoredChange* change;
    Entry* entry;
  };
  for (const StoredChange& change : strip) __builtin_prefetch(&index()[home(change.run(clock_))]);
  std::array<Found, kStrip> room;
  size_t count = 0;
  for (const StoredChange& change : strip) {
    room[count] = {&change, &entry_for(change.run(clock_))};
    count += room[count].entry->run != 0 ? 1 : 0;
  }
  const std::span found = std::span(room).first(count);
  for (const Found& one : found) restorers_[one.entry->shard].prefetch_record(one.entry->ref);
  for (const Found& one : found) {
    if (!one.entry->is_stopped) bad_records_.attempt([&] { apply(*one.change, *one.entry); });
  }
}

// Checks all that the scheduler relies on, before it changes anything.
void ChangeRecovery::apply(const StoredChange& change, Entry& entry) {
  using namespace record;  // NOLINT(google-build-using-namespace): the fields' names.
  using device::Session;
  const device::Restorer& restorer = restorers_[entry.shard];
  Session& session = restorer.session(entry.ref);
  if (!session.is(Session::kLive) || session.run != entry.run || session.history != change[kFollows])
    return stop(entry);

  const Shape& shape = shapes_[change[kShapeNumber]];
  const Plan& plan = plans_[change[kShapeNumber]];
  const auto count = narrow<uint16_t>(change[kChangeCount], limits::kCopies);
  const auto pending = narrow<uint16_t>(change[kChangePending], count);
  const int64_t timeout_ns = to_due(change[kChangeTimeout], clock_.now_ns);
  require(plan.to != nullptr && plan.from == session.state && (shape.enters || count == session.count) &&
              timeout_ns >= 0,
          "a change does not fit its session");
  const device::StateEntry& state = plan.to->entry;
  const uint32_t words = device::words_in_use(state, count);
  require(words == uint32_t{state.var_count} + shape.word_count && words <= plan.to->words_max,
          "a change does not fit its program");

  session.state = plan.to->number;
  session.flags = (shape.flags & kStoredFlags) | Session::kLive;
  session.history += shape.rule_count;
  session.call = static_cast<uint32_t>(change[kChangeCall]);
  session.count = count;
  session.pending = pending;
  session.timeout_ns = timeout_ns;
  const std::span<const int64_t> vars = change.vars(shape);
  for (size_t i = 0; i < vars.size(); ++i) session.words()[plan.words[i]] = vars[i];
  std::ranges::copy(change.other_words(shape), device::args_of(session, state));
  if (shape.has_seq) restorer.extras(entry.ref).seq = change[kChangeSeq];
  if (shape.enters && state.queue != 0) restorer.start_hand_outs(entry.ref);
}

void ChangeRecovery::stop(Entry& entry) {
  require(bad_records_.drops(), "a change does not follow its session's last step");
  entry.is_stopped = true;
  ++stopped_;
}

// Runs are mostly consecutive, and a multiple of the golden ratio spreads such numbers evenly.
size_t ChangeRecovery::home(uint64_t run) const {
  return static_cast<size_t>(static_cast<__uint128_t>(run * 0x9E37'79B9'7F4A'7C15) * index_size_ >> 64);
}

ChangeRecovery::Entry& ChangeRecovery::entry_for(uint64_t run) const {
  size_t at = home(run);
  while (index()[at].run != run && index()[at].run != 0) at = at + 1 == index_size_ ? 0 : at + 1;
  return index()[at];
}

}  // namespace agentgpu::core

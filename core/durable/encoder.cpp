#include "core/durable/encoder.hpp"

#include <algorithm>
#include <cstring>

#include "core/durable/packing.hpp"

namespace agentgpu::core {
namespace {

using namespace record;  // NOLINT(google-build-using-namespace): the fields' names.

char* put_key(shm::Key key, device::Space space, char* out) {
  std::memcpy(out, &key, sizeof key);
  out[sizeof key] = static_cast<char>(space);
  return out + kKeyBytes;
}

}  // namespace

size_t Encoder::bytes() const { return used_ - journal::kBlockHeaderBytes; }

void Encoder::clear() {
  used_ = journal::kBlockHeaderBytes;
  shapes_.clear();
}

char* Encoder::begin(size_t numbers, size_t text_bytes) {
  const size_t needed = used_ + kHeadBytes + kKeyBytes + packing_room(numbers) + text_bytes;
  if (needed > buffer_.size()) buffer_.resize(needed + needed / 2);
  return buffer_.data() + used_ + kHeadBytes;
}

void Encoder::end(Kind kind, const char* past) {
  char* const start = buffer_.data() + used_;
  const auto head = static_cast<uint32_t>((past - start - kHeadBytes) << 8 | static_cast<uint32_t>(kind));
  std::memcpy(start, &head, sizeof head);
  used_ += past - start;
}

void Encoder::plain(Kind kind, std::span<const int64_t> numbers, std::string_view text) {
  end(kind, std::ranges::copy(text, pack(numbers, begin(numbers.size(), text.size()))).out);
}

void Encoder::clock(int64_t now_ns, int64_t wall_ns, uint64_t last_run) {
  now_ns_ = now_ns;
  last_run_ = last_run;
  plain(Kind::kClock, std::array<int64_t, kClockFields>{now_ns, wall_ns, static_cast<int64_t>(last_run)});
}

void Encoder::session(const device::Image& image) {
  const device::Session& session = image.session;
  std::array<int64_t, kSessionFields> fields;
  fields[kState] = registry_->stored_state(session.state);
  fields[kRunsAgo] = static_cast<int64_t>(last_run_ - session.run);
  fields[kAgeNs] = now_ns_ - session.opened_ns;
  fields[kTimeout] = from_due(session.timeout_ns, now_ns_);
  fields[kDeadline] = from_due(session.deadline_ns, now_ns_);
  fields[kSeq] = image.seq;
  fields[kCall] = session.call;
  fields[kHistory] = session.history;
  fields[kOwner] = session.owner;
  fields[kOwnerTag] = image.owner_tag;
  fields[kCount] = session.count;
  fields[kPending] = session.pending;
  fields[kFlags] = session.flags & kStoredFlags;
  fields[kFault] = std::ranges::find(kFaults, session.fault) - kFaults.begin();
  fields[kNextCopy] = image.next_copy;
  fields[kWords] = image.words;

  const auto* const words = reinterpret_cast<const int64_t*>(&image + 1);
  char* out = begin(kSessionFields + image.words, sizeof image.place + 1 + image.key_bytes);
  std::memcpy(out, &image.place, sizeof image.place);
  out += sizeof image.place;
  *out++ = static_cast<char>(image.key_bytes);
  if (image.key_bytes > 0)
    out = std::copy_n(reinterpret_cast<const char*>(words + image.words), image.key_bytes, out);
  end(Kind::kSession, pack({words, image.words}, pack(fields, put_key(session.key, session.space, out))));
}

void Encoder::step(const device::Note& note) {
  const shm::StepFacts& facts = note.facts;
  std::array<int64_t, kStepFields> fields;
  fields[kCause] = static_cast<int64_t>(facts.cause);
  fields[kStatus] = static_cast<int64_t>(note.status);
  fields[kReason] = static_cast<int64_t>(facts.reason);
  fields[kStepRunsAgo] = note.run == 0 ? 0 : static_cast<int64_t>(last_run_ - note.run);
  fields[kFromState] = registry_->stored_state(facts.from_state) + 1;
  fields[kToState] = registry_->stored_state(note.to_state) + 1;
  fields[kInputName] = facts.name;
  fields[kSubject] = facts.subject;
  fields[kAnsweredCall] = facts.answered_call;
  fields[kAnsweredIndex] = facts.index;
  fields[kIssuedCall] = note.issued_call;
  fields[kRuleCount] = note.rule_count;
  fields[kFieldCount] = note.field_count;

  std::array<int64_t, bytecode::kTrailRules + limits::kFields> rest;
  const uint32_t ranks = std::min<uint32_t>(note.rule_count, bytecode::kTrailRules);
  for (uint32_t i = 0; i < ranks; ++i) rest[i] = note.ranks.at(i);
  std::ranges::copy(note.fields, rest.begin() + ranks);
  char* const out = put_key(note.key, note.space, begin(fields.size() + rest.size()));
  end(Kind::kStep, pack(std::span(rest).first(ranks + note.field_count), pack(fields, out)));
}

void Encoder::shape(const device::ChangeShape& shape) {
  // The journal numbers vars as they are declared, so that it doesn't depend on a record's layout.
  const std::span<const device::VarEntry> declared = registry_->vars_of(shape.to_state);
  std::array<int64_t, limits::kVars> vars;
  size_t var_count = 0;
  for (size_t i = 0; i < declared.size(); ++i) {
    if (declared[i].is_setting || !shape.has_changed(declared[i].word)) continue;
    AGENTGPU_ASSERT(var_count == 0 || declared[vars[var_count - 1]].word < declared[i].word);
    vars[var_count++] = static_cast<int64_t>(i);
  }
  std::array<int64_t, bytecode::kTrailRules> ranks;
  for (uint32_t i = 0; i < ranks.size(); ++i) ranks[i] = shape.ranks.at(i);

  std::array<int64_t, kShapeFields> fields;
  fields[kShapeCause] = static_cast<int64_t>(shape.cause);
  fields[kShapeReason] = static_cast<int64_t>(shape.reason);
  fields[kShapeFrom] = registry_->stored_state(shape.from_state);
  fields[kShapeTo] = registry_->stored_state(shape.to_state);
  fields[kShapeName] = shape.name;
  fields[kShapeFlags] = shape.flags & kStoredFlags;
  fields[kEnters] = shape.enters ? 1 : 0;
  fields[kAnswers] = shape.answers ? 1 : 0;
  fields[kBringsSeq] = shape.has_seq ? 1 : 0;
  fields[kShapeRules] = shape.rule_count;
  fields[kEventFields] = shape.field_count;
  fields[kChangedVars] = static_cast<int64_t>(var_count);
  fields[kOtherWords] = shape.word_count;
  char* out = pack(fields, begin(fields.size() + ranks.size() + var_count));
  out = pack(std::span(ranks).first(std::min<size_t>(shape.rule_count, ranks.size())), out);
  end(Kind::kShape, pack(std::span(vars).first(var_count), out));
}

uint32_t Encoder::changes(std::span<const device::LogUnit> units) {
  const auto each_change = [units](auto visit) {
    for (size_t at = 0; at < units.size();) {
      const auto& change = reinterpret_cast<const device::Change&>(units[at]);
      at += change.units();
      AGENTGPU_ASSERT(at <= units.size());
      visit(change);
    }
  };
  // New shapes go first, so that they don't cut the record into pieces.
  shape_of_change_.clear();
  each_change([&](const device::Change& change) {
    shape_of_change_.push_back(shapes_.number_of(change.shape, [&] { shape(change.shape); }));
  });

  // No change has more numbers than words, and a round's are well within a record's limit.
  static_assert(kChangeFields <= sizeof(device::Change) / 8 &&
                sizeof device::ChangeLogPage::changes * 9 / 8 < 1 << 24);
  char* out = begin(units.size_bytes() / 8);
  uint32_t count = 0;
  each_change([&](const device::Change& change) {
    std::array<int64_t, kChangeFields> fields;
    fields[kShapeNumber] = shape_of_change_[count++];
    fields[kChangeRunsAgo] = static_cast<int64_t>(last_run_ - change.run);
    fields[kFollows] = change.follows;
    fields[kChangeCall] = change.call;
    fields[kChangeCount] = change.count;
    fields[kChangePending] = change.pending;
    fields[kChangeIndex] = change.index;
    fields[kChangeTimeout] = from_due(change.timeout_ns, now_ns_);
    fields[kChangeSeq] = change.seq;
    out = pack({reinterpret_cast<const int64_t*>(&change + 1), change.value_count}, pack(fields, out));
  });
  end(Kind::kChanges, out);
  return count;
}

void Encoder::erasure(const device::Erasure& erasure) {
  end(Kind::kErasure, put_key(erasure.key, erasure.space, begin(0)));
}

void Encoder::lease(const device::Lease& lease) {
  const std::array<int64_t, kLeaseFields> fields{static_cast<int64_t>(lease.run), lease.call, lease.index,
                                                 lease.worker, lease.places};
  end(Kind::kLease, pack(fields, put_key(lease.key, lease.space, begin(fields.size()))));
}

void Encoder::space(device::Space space, std::string_view name) {
  plain(Kind::kSpace, std::array<int64_t, 1>{space}, name);
}

void Encoder::name(const program::NameRecord& name) {
  plain(Kind::kName, std::array<int64_t, kNameFields>{name.space, name.number, name.queue, name.unloaded},
        name.text);
}

void Encoder::program(const program::Version& version) {
  const int64_t first_state = registry_->stored_state(version.first_state);
  plain(Kind::kProgram, std::array<int64_t, kProgramFields>{version.space, first_state},
        registry_->sources[version.index].text);
  plain(Kind::kVersion, std::array<int64_t, kVersionFields>{first_state, version.number});
}

void Encoder::freeing(const program::Version& version) {
  plain(Kind::kVersion, std::array<int64_t, kVersionFields>{registry_->stored_state(version.first_state), 0});
}

void Encoder::client(const Client& client) {
  const std::array<int64_t, kClientFields> fields{shm::kRingsVersion, client.handle(), client.space,
                                                  static_cast<int64_t>(client.id)};
  const std::array<int64_t, 1> shards{std::ssize(client.rings)};
  end(Kind::kClient, pack(shards, pack(fields, begin(fields.size() + shards.size()))));
}

void Encoder::rings(const Rings& client, uint32_t slots) {
  const device::RingPositions& logged = client.logged;
  // A listing's decisions are not logged. They would outgrow the live state, and start a compaction that
  // removes the very steps that the user is looking for.
  if (logged.is_transient) slots = 0;
  const uint32_t read_head = logged.is_transient ? logged.decision_tail : client.read_head;
  const std::array<int64_t, kRingsFields> fields{rings_name(logged.handle, client.shard),
                                                 logged.input_head,
                                                 read_head,
                                                 logged.decision_tail,
                                                 logged.queue,
                                                 logged.capacity,
                                                 slots};
  char* out = pack(fields, begin(fields.size() + size_t{8} * slots));
  shm::DecisionSlot before{};
  for (uint32_t at = logged.decision_tail - slots; at != logged.decision_tail; ++at) {
    const shm::DecisionSlot slot = client.outbox->decisions.at(at);
    out = pack(differ(slot, before).words, out);
    before = slot;
  }
  end(Kind::kRings, out);
  if (client.spent.is_empty()) return;
  std::array<int64_t, 1 + shm::SlotSet::kWords> numbers{fields[kRingsName]};
  std::ranges::copy(client.spent.words, numbers.begin() + 1);
  plain(Kind::kSpent, numbers);
}

void Encoder::departure(uint32_t handle) { plain(Kind::kDeparture, std::array<int64_t, 1>{handle}); }

void Encoder::mark(const journal::StorePosition& mark) {
  plain(Kind::kMark, std::array{static_cast<int64_t>(mark.folder), static_cast<int64_t>(mark.start),
                                static_cast<int64_t>(mark.store_commits)});
}

void Encoder::start() { plain(Kind::kStart, {}); }
void Encoder::whole() { plain(Kind::kWhole, {}); }

}  // namespace agentgpu::core

#include "core/replay.hpp"

#include <fmt/core.h>

#include "program/compile.hpp"

namespace agentgpu::core {
namespace {

using namespace record;  // NOLINT(google-build-using-namespace): the fields' names.
using device::Session;

// A record's bucket is fetched this many records ahead, and its session half as many.
constexpr uint32_t kLookAhead = 32;

constexpr bool has_key(Kind kind) { return kind >= Kind::kSession && kind <= Kind::kLease; }

}  // namespace

Replay::Replay(Registry& registry, device::Engine& engine, Mode mode)
    : registry_(registry), engine_(engine), restorer_(engine), mode_(mode) {}

template <typename Action>
void Replay::tolerate(Action action) {
  try {
    action();
  } catch (const Nonsense& nonsense) {
    if (mode_ == Mode::kStrict)
      throw journal::Damage(std::string(block_.path), block_.offset, nonsense.what());
    ++dropped_records_;
  }
}

void Replay::apply(const journal::Block& block) {
  if (block.path != block_.path) {
    found_.is_newest_file_whole = false;
    if (!first_block_) first_block_ = block;
  }
  block_ = block;
  std::array<Pending, kLookAhead> ahead;
  std::string_view body = block.body;
  tolerate([&] {
    for (uint32_t seen = 0, applied = 0; applied < seen || !body.empty(); ++applied) {
      while (seen - applied < kLookAhead && !body.empty()) ahead[seen++ % kLookAhead] = look_ahead(body);
      if (seen - applied > kLookAhead / 2)
        restorer_.prefetch_record(ahead[(applied + kLookAhead / 2) % kLookAhead].hash);
      tolerate([&] { apply(ahead[applied % kLookAhead]); });
    }
  });
}

void Replay::gather_definitions(std::span<const journal::Block> blocks) {
  std::multimap<int64_t, Fields> programs;  // By their first state, which is the order of loading.
  for (const journal::Block& block : blocks) {
    tolerate([&] {
      for (std::string_view body = block.body; !body.empty();) {
        Fields fields(body);
        if (fields.kind() == Kind::kSpace) apply_space(fields);
        if (fields.kind() == Kind::kProgram)
          programs.emplace(Fields(fields).numbers<kProgramFields>()[kFirstState], fields);
      }
    });
  }
  for (auto& program : programs) tolerate([&] { apply_program(program.second); });
  dropped_records_ = 0;  // `apply` meets them again.
}

Replay::Pending Replay::look_ahead(std::string_view& body) const {
  Pending record{Fields(body), {}, 0, 0};
  if (!has_key(record.fields.kind())) return record;
  std::tie(record.key, record.stored_space) = record.fields.key();
  // A namespace that is yet to be defined gets the number that it has in the journal, or is refused.
  record.hash =
      restorer_.prefetch_bucket(record.key, spaces_[record.stored_space].value_or(record.stored_space));
  return record;
}

void Replay::apply(Pending& record) {
  Fields& fields = record.fields;
  switch (fields.kind()) {
    case Kind::kSession: return apply_session(record);
    case Kind::kErasure: return restorer_.erase(record.key, space_of(record.stored_space), record.hash);
    case Kind::kLease: return apply_lease(record);
    case Kind::kClock: return apply_clock(fields);
    case Kind::kSpace: return apply_space(fields);
    case Kind::kProgram: return apply_program(fields);
    case Kind::kClient: return apply_client(fields);
    case Kind::kRings: return apply_rings(fields);
    case Kind::kDeparture: clients_.erase(device::port_of(narrow<uint32_t>(fields.numbers<1>()[0]))); return;
    case Kind::kWhole: has_whole_file_ = found_.is_newest_file_whole = true; return;
  }
  throw Nonsense("a record is of no known kind");
}

device::Space Replay::space_of(int64_t stored) const {
  const std::optional<device::Space>& space = spaces_[narrow<uint8_t>(stored)];
  if (!space) throw Nonsense("a record is of no known namespace");
  return *space;
}

void Replay::update_tables() {
  if (std::exchange(has_new_tables_, false)) engine_.set_tables(registry_.library.tables());
}

void Replay::apply_clock(Fields& fields) {
  const auto clock = fields.numbers<kClockFields>();
  found_.now_ns = narrow<int64_t>(clock[kNowNs], kNowNsMax);
  found_.last_run = narrow<uint64_t>(clock[kLastRun], INT64_MAX);
  latest_ns_ = std::max(latest_ns_, found_.now_ns);
  wall_ns_ = clock[kWallNs];
}

void Replay::apply_session(Pending& record) {
  if (has_new_tables_) update_tables();
  const size_t record_bytes = kHeadBytes + kKeyBytes + record.fields.rest().size();
  const auto fields = record.fields.numbers<kSessionFields>();
  require(static_cast<uint64_t>(fields[kState]) < states_.size(), "a session is in no known state");
  const KnownState& known = states_[fields[kState]];
  require(known.number != shm::kNoState && known.stored_space == record.stored_space,
          "a session is in no known state");
  const Session session = session_of(record, fields, known);

  std::array<int64_t, device::kSessionWordsMax> words;
  const auto count = static_cast<size_t>(fields[kWords]);
  record.fields.read({words.data(), count});
  const std::string_view key_text = record.fields.rest();
  require(key_text.size() <= limits::kKeyBytes, "a key is too long");
  const auto next_copy = narrow<uint32_t>(fields[kNextCopy], session.count);
  std::copy_n(words.begin(), count, restorer_.put(session, record.hash, known.pool, next_copy, key_text));
  if (!key_text.empty() || found_.image_sizes.count == 0) found_.image_sizes.add(record_bytes);
}

// Checks all that the scheduler relies on.
Session Replay::session_of(const Pending& record, const std::array<int64_t, kSessionFields>& fields,
                           const KnownState& known) const {
  Session session{};
  session.key = record.key;
  session.space = space_of(record.stored_space);
  session.state = known.number;
  session.run = found_.last_run - static_cast<uint64_t>(fields[kRunsAgo]);
  session.seq = fields[kSeq];
  session.opened_ns = found_.now_ns - narrow<int64_t>(fields[kAgeNs], found_.now_ns);
  session.timeout_ns = to_due(fields[kTimeout], found_.now_ns);
  session.deadline_ns = to_due(fields[kDeadline], found_.now_ns);
  session.call = static_cast<uint32_t>(fields[kCall]);
  session.history = static_cast<uint32_t>(fields[kHistory]);
  session.owner = static_cast<uint32_t>(fields[kOwner]);
  session.owner_tag = static_cast<uint32_t>(fields[kOwnerTag]);
  session.count = narrow<uint16_t>(fields[kCount], limits::kCopies);
  session.pending = narrow<uint16_t>(fields[kPending], session.count);
  session.fault = kFaults[narrow<size_t>(fields[kFault], kFaults.size() - 1)];
  session.set(Session::kLive | (fields[kFlags] & kStoredFlags));

  const device::StateEntry& state = registry_.library.tables().states[known.number];
  require(fields[kWords] == device::words_in_use(state, session.count) && fields[kWords] <= known.words_max &&
              session.is(Session::kFinal) == state.is_final,
          "a session does not fit its program");
  const bool may_age = state.is_final && !session.is(Session::kKeep | Session::kOwesNotice);
  require(session.run != 0 && session.timeout_ns >= 0 && session.deadline_ns >= 0 &&
              (may_age || !session.is(Session::kAging)),
          "a session contradicts itself");
  return session;
}

void Replay::apply_lease(Pending& record) {
  const auto fields = record.fields.numbers<kLeaseFields>();
  device::Lease lease{};
  lease.key = record.key;
  lease.space = space_of(record.stored_space);
  lease.run = static_cast<uint64_t>(fields[kLeaseRun]);
  lease.call = narrow<uint32_t>(fields[kLeaseCall]);
  lease.index = narrow<uint16_t>(fields[kIndex], limits::kCopies - 1);
  lease.worker = narrow<uint32_t>(fields[kWorker]);
  lease.places = narrow<uint16_t>(fields[kPlaces]);
  require(lease.worker != 0, "a lease has no worker");
  restorer_.put(lease);
}

// Each file repeats the definitions. New records are written in the registry's numbers, so except in a
// salvage, which starts a new journal, those must be the stored ones.
void Replay::apply_space(Fields& fields) {
  const auto stored = narrow<uint8_t>(fields.numbers<1>()[0]);
  if (spaces_[stored]) return;
  require(mode_ == Mode::kSalvage ? !first_block_ : stored == registry_.spaces.size(),
          "a namespace is out of order");
  spaces_[stored] = registry_.add_space(std::string(fields.rest()), {});
  has_new_tables_ = true;
}

void Replay::apply_program(Fields& fields) {
  const auto numbers = fields.numbers<kProgramFields>();
  const device::Space space = space_of(numbers[kProgramSpace]);
  const auto stored = narrow<uint32_t>(numbers[kFirstState], limits::kLoadedStates);
  if (stored < states_.size() && states_[stored].number != shm::kNoState) return;

  program::Loaded loaded;
  try {
    loaded = registry_.load(space, program::compile(fields.rest(), "a stored program"), fields.rest());
  } catch (const std::runtime_error& error) {
    throw Nonsense(error.what());
  }
  has_new_tables_ = true;
  found_.registry_bytes += fields.rest().size();
  const device::Tables& tables = registry_.library.tables();
  const device::VersionEntry& version = tables.versions[loaded.index];
  require(mode_ == Mode::kSalvage || version.first_state == stored, "a program is out of order");

  const auto states =
      std::span(tables.states).subspan(version.first_state, tables.states[version.first_state].state_count);
  const bool has_queues =
      std::ranges::any_of(states, [](const device::StateEntry& state) { return state.queue != 0; });
  states_.resize(std::max(states_.size(), stored + states.size()));
  for (uint32_t i = 0; i < states.size(); ++i) {
    states_[stored + i] = {
        version.first_state + i,
        static_cast<uint16_t>(version.session_words - (has_queues ? device::kQueueWords : 0)),
        static_cast<uint8_t>(device::pool_for(version.session_words)),
        static_cast<uint8_t>(numbers[kProgramSpace])};
  }
}

// A client of another layout version could not attach, so its records are passed over.
void Replay::apply_client(Fields& fields) {
  const auto numbers = fields.numbers<kClientFields>();
  if (mode_ == Mode::kSalvage || numbers[kLayout] != shm::kLayoutVersion) return;
  const auto handle = narrow<uint32_t>(numbers[kClientHandle]);
  require(handle != 0, "a client has no handle");
  KnownClient& known = clients_[device::port_of(handle)];
  if (known.client.logged.handle == handle) return;
  known = {};
  known.client.id = static_cast<uint64_t>(numbers[kId]);
  known.client.space = space_of(numbers[kClientSpace]);
  known.client.logged.handle = handle;
}

void Replay::apply_rings(Fields& fields) {
  const auto numbers = fields.numbers<kRingsFields>();
  const auto found = clients_.find(device::port_of(narrow<uint32_t>(numbers[kHandle])));
  if (found == clients_.end() || found->second.client.logged.handle != numbers[kHandle]) return;
  auto& [client, unread] = found->second;
  client.logged = {client.logged.handle, narrow<uint32_t>(numbers[kInputHead]),
                   narrow<uint32_t>(numbers[kDecisionTail]), narrow<device::Queue>(numbers[kQueue]),
                   narrow<uint16_t>(numbers[kCapacity])};
  client.read_head = narrow<uint32_t>(numbers[kDecisionHead]);
  const uint32_t tail = client.passed_tail = client.logged.decision_tail;
  require(tail - client.read_head <= limits::kDecisionSlots, "a client's ring overflows");
  require(client.logged.queue == 0 ? client.logged.capacity == 0
                                   : registry_.library.has_queue(client.space, client.logged.queue),
          "a worker is of no known queue");
  unread.push_back({fields, narrow<uint32_t>(numbers[kSlots], limits::kDecisionSlots), tail});
  while (!unread.empty() && tail - unread.front().tail >= tail - client.read_head) unread.pop_front();
}

void Replay::finish_client(KnownClient& known) {
  Client& client = registry_.clients[device::port_of(known.client.logged.handle)] = std::move(known.client);
  client.outbox = shm::Private<shm::Segment>();
  for (Rings& rings : known.unread) {
    found_.registry_bytes += rings.slots.rest().size();
    for (uint32_t at = rings.tail - rings.count; at != rings.tail; ++at)
      rings.slots.read(client.outbox->decisions.at(at).words);
  }
  restorer_.attach(client.space, client.logged, client.read_head, *client.outbox);
}

Recovered Replay::finish(int64_t wall_ns, int64_t host_ns) {
  if (first_block_ && !has_whole_file_ && mode_ == Mode::kStrict) {
    throw journal::Damage(std::string(first_block_->path), 0,
                          "it needs the file before it, which is missing");
  }
  update_tables();
  for (auto& entry : clients_) tolerate([&] { finish_client(entry.second); });
  // A date that has gone back counts as no time at all.
  const int64_t down_ns = std::max<int64_t>(arithmetic::subtract(wall_ns, wall_ns_), 0);
  found_.now_ns = first_block_ ? std::min(arithmetic::add(latest_ns_, down_ns), kNowNsMax) : host_ns;
  restorer_.finish(found_.now_ns, host_ns, found_.last_run);
  found_.sessions = restorer_.sessions();
  found_.leases = restorer_.leases();
  return found_;
}

}  // namespace agentgpu::core

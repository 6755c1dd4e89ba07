#include "core/durable/recovery.hpp"

#include <deque>
#include <map>

#include "core/durable/change_recovery.hpp"

namespace agentgpu::core {
namespace {

using namespace record;  // NOLINT(google-build-using-namespace): the fields' names.

// Reads the blocks three times: forwards for everything but the sessions, backwards for their whole records,
// and forwards for the changes since those. The first pass notes where the changes are.
class Recovery {
 public:
  Recovery(Registry& registry, device::Engine& engine, const RecoveryOptions& options)
      : registry_(registry),
        engine_(engine),
        options_(options),
        restorers_(engine),
        definitions_(registry, options.is_salvage),
        bad_records_(options.is_salvage) {}

  Recovered run(journal::Reader& reader) {
    try {
      read_forwards(reader);
      link_programs();
      free_unused_names();
      engine_.set_tables(registry_.library.tables());
      for (auto& entry : clients_) finish_client(entry.second);
      restore_sessions();
    } catch (const BadRecord& error) {
      throw journal::Damage(std::string(block_.path), block_.offset, error.what());
    }
    found_.mark.blocks = reader.last_sequence();
    return finish();
  }

 private:
  struct Decisions {
    Decoder slots;
    uint32_t count;
    uint32_t tail;
  };
  struct KnownClient {
    Client client;
    // By shard. Unpacked only if they are still unread at the end.
    std::vector<std::deque<Decisions>> unread;
  };

  void read_forwards(journal::Reader& reader);
  void gather_spaces();
  void link_programs();
  void free_unused_names();
  void apply(const journal::Block& block);
  void apply(Decoder& record);
  void apply_lease(Decoder& record);
  void apply_client(Decoder& record);
  void apply_rings(Decoder& record);
  void apply_spent(Decoder& record);
  // Null for those of a client that is passed over.
  std::pair<Rings*, std::deque<Decisions>*> find_rings(int64_t name);
  void finish_client(KnownClient& known);
  void restore_sessions();
  void apply_changes(std::span<const RestoredSession> restored);
  Recovered finish();

  Registry& registry_;
  device::Engine& engine_;
  const RecoveryOptions& options_;
  device::Restorers restorers_;
  Definitions definitions_;
  StoredPrograms programs_;
  BadRecordPolicy bad_records_;

  std::vector<journal::Block> blocks_;
  journal::Block block_{};                   // The current one, for error messages.
  std::map<uint32_t, KnownClient> clients_;  // By port.
  uint64_t session_records_ = 0;
  uint64_t erasures_ = 0;
  std::vector<Decoder> change_records_;
  std::vector<size_t> change_record_ends_;  // By block.
  bool has_changes_ = false;
  bool has_whole_file_ = false;
  Recovered found_;
};

// A block is applied while its checksum has left it in the cache, except in a salvage.
void Recovery::read_forwards(journal::Reader& reader) {
  while (const std::optional<journal::Block> block = reader.next()) {
    blocks_.push_back(*block);
    if (!options_.is_salvage) apply(blocks_.back());
  }
  if (options_.is_salvage) {
    gather_spaces();
    for (const journal::Block& block : blocks_) apply(block);
  } else if (!blocks_.empty() && !has_whole_file_) {
    throw journal::Damage(std::string(blocks_.front().path), 0,
                          "it needs the file before it, which is missing");
  }
}

// A salvage takes the namespaces from any intact block, since their first records may be lost.
void Recovery::gather_spaces() {
  for (const journal::Block& block : blocks_) {
    BadRecordPolicy(true).each_record(block.body, [&](const Decoder& record) {
      if (record.kind() == Kind::kSpace) definitions_.add_space(record);
    });
  }
}

// This follows the forward pass, which shows the versions that were freed. If the journal lacks a name, the
// file counts as not whole, so that a sweep writes it.
void Recovery::link_programs() {
  registry_.library.end_restoring_names();
  for (const auto& stored : programs_) {
    block_ = blocks_[stored.second.block];
    bad_records_.attempt(
        [&] { found_.is_newest_file_whole &= definitions_.add_program(stored.first, stored.second); });
  }
  if (!blocks_.empty()) block_ = blocks_.back();
}

void Recovery::free_unused_names() {
  std::vector<device::Queue> served;
  for (const auto& [port, known] : clients_) {
    for (const Rings& rings : known.client.rings) served.push_back(rings.logged.queue);
  }
  std::vector<program::NameRecord> freed = registry_.library.free_unused_names(served);
  if (!options_.is_salvage) found_.freed_names = std::move(freed);  // A new journal never had them.
}

// `block` must be an element of `blocks_`.
void Recovery::apply(const journal::Block& block) {
  AGENTGPU_ASSERT(&block >= blocks_.data() && &block < blocks_.data() + blocks_.size());
  if (block.path != block_.path) found_.is_newest_file_whole = false;
  block_ = block;
  bad_records_.each_record(block.body, [&](Decoder& record) {
    if (ChangeRecovery::needs(record.kind())) change_records_.push_back(record);
    if (record.kind() == Kind::kProgram || record.kind() == Kind::kVersion) {
      programs_.read(record, &block - blocks_.data());
    } else if (record.kind() == Kind::kSession) {
      ++session_records_;
    } else if (record.kind() != Kind::kStep) {
      apply(record);
    }
  });
  change_record_ends_.push_back(change_records_.size());
}

void Recovery::apply(Decoder& record) {
  switch (record.kind()) {
    case Kind::kClock: {
      const Clock clock = Clock::from(record);
      found_.now_ns = std::max(found_.now_ns, clock.now_ns);
      found_.last_wall_ns = clock.wall_ns;
      found_.last_run = std::max(found_.last_run, clock.last_run);
      return;
    }
    case Kind::kErasure: ++erasures_; return;
    case Kind::kLease: return apply_lease(record);
    case Kind::kSpace: return definitions_.add_space(record);
    case Kind::kName: return definitions_.add_name(record);
    case Kind::kClient: return apply_client(record);
    case Kind::kRings: return apply_rings(record);
    case Kind::kSpent: return apply_spent(record);
    case Kind::kDeparture: clients_.erase(device::port_of(narrow<uint32_t>(record.numbers<1>()[0]))); return;
    case Kind::kMark: {
      const auto numbers = record.numbers<kMarkFields>();
      found_.mark = {static_cast<uint64_t>(numbers[kFolder]), static_cast<uint64_t>(numbers[kDaemonStart]),
                     static_cast<uint64_t>(numbers[kStoreCommits])};
      return;
    }
    case Kind::kChanges: has_changes_ = true; return;
    case Kind::kShape:
    case Kind::kStart: return;
    case Kind::kWhole: has_whole_file_ = found_.is_newest_file_whole = true; return;
    default: throw BadRecord("a record is of no known kind");
  }
}

void Recovery::apply_lease(Decoder& record) {
  if (options_.is_salvage) return;  // Some may be lost, so they are worked out from the sessions.
  const auto [key, stored_space] = record.key();
  const auto fields = record.numbers<kLeaseFields>();
  device::Lease lease{};
  lease.key = key;
  lease.space = definitions_.space(stored_space);
  lease.run = static_cast<uint64_t>(fields[kLeaseRun]);
  lease.call = narrow<uint32_t>(fields[kLeaseCall]);
  lease.index = narrow<uint16_t>(fields[kIndex], limits::kCopies - 1);
  lease.worker = narrow<uint32_t>(fields[kWorker]);
  lease.places = narrow<uint16_t>(fields[kPlaces]);
  require(lease.worker != 0, "a lease has no worker");
  restorers_.of(key).put(lease);
}

// A client with another version of the rings could not attach, so its records are passed over.
void Recovery::apply_client(Decoder& record) {
  const auto numbers = record.numbers<kClientFields>();
  if (options_.is_salvage || numbers[kLayout] != shm::kRingsVersion) return;
  const auto handle = narrow<uint32_t>(numbers[kClientHandle]);
  require(handle != 0, "a client has no handle");
  const auto shards = narrow<uint32_t>(record.numbers<1>()[0], limits::kShards);
  require(shards != 0, "a client has no rings");
  KnownClient& known = clients_[device::port_of(handle)];
  if (!known.unread.empty() && known.client.handle() == handle) return;
  known = {{static_cast<uint64_t>(numbers[kId]), definitions_.space(numbers[kClientSpace]),
            std::vector<Rings>(shards)},
           std::vector<std::deque<Decisions>>(shards)};
  known.client.name_rings(handle);
}

std::pair<Rings*, std::deque<Recovery::Decisions>*> Recovery::find_rings(int64_t name) {
  const auto handle = static_cast<uint32_t>(name);
  const auto found = clients_.find(device::port_of(handle));
  if (found == clients_.end() || found->second.client.handle() != handle) return {};
  auto& [client, unread] = found->second;
  const auto shard = narrow<size_t>(name >> 32, std::ssize(unread) - 1);
  return {&client.rings[shard], &unread[shard]};
}

void Recovery::apply_spent(Decoder& record) {
  const auto numbers = record.numbers<1 + shm::SlotSet::kWords>();
  if (Rings* const rings = find_rings(numbers[0]).first)
    std::copy(numbers.begin() + 1, numbers.end(), rings->spent.words.begin());
}

void Recovery::apply_rings(Decoder& record) {
  const auto numbers = record.numbers<kRingsFields>();
  const auto [rings, unread] = find_rings(numbers[kRingsName]);
  if (rings == nullptr) return;
  rings->spent = {};
  rings->logged = {rings->logged.handle,
                   narrow<uint32_t>(numbers[kInputHead]),
                   narrow<uint32_t>(numbers[kDecisionTail]),
                   narrow<device::Queue>(numbers[kQueue]),
                   narrow<uint16_t>(numbers[kCapacity]),
                   0};
  const uint32_t head = rings->read_head = narrow<uint32_t>(numbers[kDecisionHead]);
  const uint32_t tail = rings->delivered_tail = rings->logged.decision_tail;
  require(tail - head <= limits::kDecisionSlots, "a client's ring overflows");
  if (numbers[kSlots] == tail - head) unread->clear();  // As when a sweep repeats them.
  unread->push_back({record, narrow<uint32_t>(numbers[kSlots], limits::kDecisionSlots), tail});
  while (!unread->empty() && tail - unread->front().tail >= tail - head) unread->pop_front();
}

// A client with another number of shards is dismissed: the journal knows its inputs only by their positions
// in the old rings.
void Recovery::finish_client(KnownClient& known) {
  const uint32_t handle = known.client.handle();
  if (known.client.rings.size() != restorers_.size()) {
    restorers_.front().note_handle(handle);
    return found_.dismissed.push_back(handle);
  }
  Client& client = registry_.clients[device::port_of(handle)] = std::move(known.client);
  client.make_outboxes();
  for (const Rings& rings : client.rings) {
    require(rings.logged.queue == 0 ? rings.logged.capacity == 0
                                    : registry_.library.has_queue(client.space, rings.logged.queue),
            "a worker is of no known queue");
    for (Decisions& run : known.unread[rings.shard]) {
      found_.registry_bytes += run.slots.rest().size();
      shm::DecisionSlot before{};
      for (uint32_t at = run.tail - run.count; at != run.tail; ++at)
        before = rings.outbox->decisions.at(at) = differ({run.slots.numbers<8>()}, before);
    }
    restorers_[rings.shard].attach(client.space, rings.logged, rings.read_head, client.outboxes);
  }
}

void Recovery::restore_sessions() {
  SessionRecovery sessions(definitions_, restorers_, bad_records_, session_records_, erasures_);
  for (size_t i = blocks_.size(); i-- > 0;) {
    block_ = blocks_[i];
    sessions.apply(block_.body, i);
    if (options_.is_salvage) sessions.forget_places();  // A kStart record may be among what is lost.
  }
  found_.image_sizes = sessions.image_sizes();
  if (has_changes_) apply_changes(sessions.restored());
  if (!options_.is_salvage) return;
  for (device::Restorer& restorer : restorers_) restorer.return_copies();
}

void Recovery::apply_changes(std::span<const RestoredSession> restored) {
  ChangeRecovery changes(definitions_, restorers_, bad_records_, restored);
  for (size_t i = 0, first = 0; i < blocks_.size(); first = change_record_ends_[i++]) {
    block_ = blocks_[i];
    changes.apply(std::span(change_records_).subspan(first, change_record_ends_[i] - first), block_.body, i);
  }
  found_.stopped_sessions = changes.stopped();
}

Recovered Recovery::finish() {
  // If the system's date was set back, the downtime counts as zero.
  const int64_t down_ns = std::max<int64_t>(arithmetic::subtract(options_.wall_ns(), found_.last_wall_ns), 0);
  const int64_t host_ns = options_.host_ns();
  found_.now_ns = blocks_.empty() ? host_ns : std::min(arithmetic::add(found_.now_ns, down_ns), kNowNsMax);
  for (device::Restorer& restorer : restorers_) {
    restorer.finish(found_.now_ns, host_ns, found_.last_run);
    found_.sessions += restorer.sessions();
    restorer.list_evicted(found_.evicted);
    found_.live.push_back({restorer.sessions(), restorer.leases()});
  }
  for (const Source& source : registry_.sources) found_.registry_bytes += source.text.size();
  found_.blocks = blocks_.size();
  found_.dropped_records = bad_records_.dropped();
  return found_;
}

}  // namespace

Recovered recover(journal::Reader& reader, Registry& registry, device::Engine& engine,
                  const RecoveryOptions& options) {
  return Recovery(registry, engine, options).run(reader);
}

}  // namespace agentgpu::core

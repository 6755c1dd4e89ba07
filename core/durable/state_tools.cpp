#include "core/durable/state_tools.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/durable/committer.hpp"
#include "device/cpu/cpu_backend.hpp"

namespace agentgpu::core {
namespace {

constexpr size_t kDamageShownMax = 100;
// No record of a session or a lease is shorter.
constexpr uint64_t kRecordBytesMin = record::kHeadBytes + record::kKeyBytes + 4;

// A journal, read into an engine that is sure to be large enough.
struct LoadedJournal {
  LoadedJournal(journal::Reader& reader, bool is_salvage)
      : engine(device::make_cpu_backend(), {.sessions_max = static_cast<uint32_t>(std::min<uint64_t>(
                                                reader.bytes() / kRecordBytesMin + 1, limits::kSessions)),
                                            .retention_ms = device::kNever}) {
    // With the earliest date there is, no time has passed.
    recovered = recover(reader, registry, engine, {is_salvage, [] { return INT64_MIN; }, [] { return 0; }});
    findings = {.bytes = reader.bytes(),
                .blocks = recovered.blocks,
                .namespaces = {},
                .programs = static_cast<uint32_t>(registry.library.versions().size()),
                .sessions = recovered.sessions,
                .clients = static_cast<uint32_t>(registry.clients.size() + recovered.dismissed.size()),
                .mark = recovered.mark,
                .torn_tail = reader.torn_tail(),
                .damage = {},
                .dropped_records = recovered.dropped_records,
                .stopped_sessions = recovered.stopped_sessions};
    for (const Namespace& space : registry.spaces) findings.namespaces.push_back(space.name);
  }

  Registry registry;
  device::Engine engine;
  Recovered recovered;
  Findings findings;
};

class SalvageObserver final : public device::RoundObserver {
 public:
  explicit SalvageObserver(Committer& committer) : committer_(committer) {}
  void watch(int64_t /*now_ns*/, bool /*may_have_decided*/) override { committer_.advance(); }

 private:
  Committer& committer_;
};

// Unlike a journal::Writer, it keeps the blocks' numbers, and syncs each file only once.
class BlockCopier {
 public:
  explicit BlockCopier(journal::Disk& disk) : disk_(disk) {}

  void begin_file(uint64_t sequence) {
    end_file();
    file_ = disk_.create(journal::file_name(++generation_));
    salt_ = disk_.random();
    sequence_ = sequence;
    offset_ = 0;
    unwritten_ = journal::bytes_of(journal::make_file_header(salt_, sequence));
  }

  void add(std::string_view body) {
    unwritten_ += journal::bytes_of(journal::make_block_header(salt_, sequence_++, body));
    unwritten_ += body;
    if (unwritten_.size() < kWriteBytes) return;
    file_->write(offset_, unwritten_);
    offset_ += std::exchange(unwritten_, {}).size();
  }

  void end_file() {
    if (!file_) return;
    unwritten_ += journal::bytes_of(journal::make_block_header(salt_, sequence_, {}));
    file_->commit(offset_, unwritten_);
  }

 private:
  static constexpr size_t kWriteBytes = 1 << 20;

  journal::Disk& disk_;
  std::unique_ptr<journal::File> file_;
  uint64_t generation_ = 0;
  uint64_t salt_ = 0;
  uint64_t sequence_ = 0;
  uint64_t offset_ = 0;
  std::string unwritten_;
};

class RecordRenamer {
 public:
  explicit RecordRenamer(const NewNames& names) : names_(names) {}

  std::string rename(std::string_view block) {
    std::string renamed;
    while (!block.empty()) {
      const char* const start = block.data();
      Decoder record(block);
      if (record.kind() == record::Kind::kSpace) {
        const auto number = narrow<device::Space>(record.numbers<1>()[0]);
        const auto found = names_.find(record.rest());
        encoder_.space(number, found != names_.end() ? found->second : record.rest());
        renamed += take_encoded();
        continue;
      }
      renamed.append(start, static_cast<size_t>(block.data() - start));
      if (record.kind() == record::Kind::kDeparture) clients_.erase(record.numbers<1>()[0]);
      if (record.kind() == record::Kind::kClient)
        clients_.insert(record.numbers<record::kClientFields>()[record::kClientHandle]);
    }
    return renamed;
  }

  std::string last_block(const journal::StorePosition& mark) {
    for (const int64_t handle : clients_) encoder_.departure(static_cast<uint32_t>(handle));
    encoder_.mark(mark);
    return take_encoded();
  }

 private:
  std::string take_encoded() {
    std::string records(encoder_.block().subspan(journal::kBlockHeaderBytes).data(), encoder_.bytes());
    encoder_.clear();
    return records;
  }

  const NewNames& names_;
  Registry registry_;
  Encoder encoder_{registry_};
  std::set<int64_t> clients_;  // The handles of those that have not departed.
};

}  // namespace

Findings verify(journal::Disk& disk) {
  journal::Reader reader(disk);
  if (reader.is_empty()) throw std::runtime_error(fmt::format("{} holds no journal", disk.path()));
  return LoadedJournal(reader, false).findings;
}

Findings salvage(journal::Disk& from, journal::Disk& to, journal::Pairing* pairing) {
  std::vector<std::string> damage;
  journal::Reader reader(from, [&damage](const journal::Damage& found) {
    if (damage.size() < kDamageShownMax) damage.emplace_back(found.what());
  });
  LoadedJournal loaded(reader, true);
  loaded.findings.damage = damage;

  // Both clocks stand where the old journal ended, so the time since then counts when a daemon starts.
  const int64_t wall_ns = loaded.recovered.blocks > 0 ? loaded.recovered.last_wall_ns : system_wall_ns();
  const Options options{.compaction = {.images_min = 1 << 16},
                        .host_ns = [] { return int64_t{0}; },
                        .wall_ns = [wall_ns] { return wall_ns; },
                        .pair = [pairing](const journal::StorePosition&) { return pairing; }};
  Committer committer(to, journal::Reader(to), loaded.recovered, loaded.registry, loaded.engine.open_logs(),
                      options);
  for (SalvageObserver observer(committer); committer.is_compacting(); committer.flush())
    loaded.engine.run_at(0, observer);
  return loaded.findings;
}

void copy_renamed(journal::Disk& from, journal::Disk& to, const NewNames& names,
                  const journal::StorePosition& mark) {
  journal::Reader reader(from);
  AGENTGPU_ASSERT(!reader.is_empty());
  BlockCopier copier(to);
  RecordRenamer renamer(names);
  for (std::string_view path; const std::optional<journal::Block> block = reader.next();) {
    if (std::exchange(path, block->path) != block->path) copier.begin_file(reader.last_sequence());
    copier.add(renamer.rename(block->body));
  }
  copier.add(renamer.last_block(mark));
  copier.end_file();
  to.sync();
}

}  // namespace agentgpu::core

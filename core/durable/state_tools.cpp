#include "core/durable/state_tools.hpp"

#include <fmt/core.h>

#include <algorithm>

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
                .namespaces = static_cast<uint32_t>(registry.spaces.size()),
                .programs = static_cast<uint32_t>(registry.library.versions().size()),
                .sessions = recovered.sessions,
                .clients = static_cast<uint32_t>(registry.clients.size() + recovered.dismissed.size()),
                .mark = recovered.mark,
                .torn_tail = reader.torn_tail(),
                .damage = {},
                .dropped_records = recovered.dropped_records,
                .stopped_sessions = recovered.stopped_sessions};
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

}  // namespace agentgpu::core

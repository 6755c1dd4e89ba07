#include "core/runtime.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/durable/committer.hpp"
#include "device/cpu/cpu_backend.hpp"

namespace agentgpu::core {
namespace {

// Commits between rounds, and then calls the next observer. It never dozes, since decisions wait for it.
class CommitObserver final : public device::RoundObserver {
 public:
  CommitObserver(Committer& committer, device::Engine& engine, device::RoundObserver& next)
      : committer_(committer), engine_(engine), next_(next) {}
  CommitObserver(const CommitObserver&) = delete;
  CommitObserver& operator=(const CommitObserver&) = delete;
  ~CommitObserver() override { set_committing(false); }

  void watch(int64_t now_ns, bool may_have_decided) override {
    const bool delivered = committer_.advance();
    set_committing(committer_.is_committing());
    next_.watch(now_ns, delivered || may_have_decided);
  }

 private:
  void set_committing(bool is_committing) {
    if (std::exchange(is_committing_, is_committing) != is_committing) engine_.set_committing(is_committing);
  }

  Committer& committer_;
  device::Engine& engine_;
  device::RoundObserver& next_;
  bool is_committing_ = false;
};

// Recovery runs in the host's memory. So with a journal, a GPU's `backend` is left with the caller until
// then.
std::unique_ptr<device::Backend> first_backend(std::unique_ptr<device::Backend>& backend, bool has_journal) {
  return has_journal && !backend->is_host() ? device::make_cpu_backend() : std::exchange(backend, nullptr);
}

}  // namespace

Runtime::Runtime(std::unique_ptr<device::Backend> backend, Options options, journal::Disk* disk)
    : options_(std::move(options)), engine_(first_backend(backend, disk != nullptr), options_.engine) {
  if (options_.interprets_all) registry_.library.interpret_all();
  if (disk != nullptr) open_journal(*disk, std::move(backend));
}

Runtime::~Runtime() = default;

void Runtime::open_journal(journal::Disk& disk, std::unique_ptr<device::Backend> backend) {
  journal::Reader reader(disk);
  const Recovered recovered =
      recover(reader, registry_, engine_, {.wall_ns = options_.wall_ns, .host_ns = options_.host_ns});
  torn_tail_ = reader.torn_tail();
  recovered_sessions_ = recovered.sessions;
  evicted_finals_ = recovered.evicted.size();
  dismissed_clients_ = recovered.dismissed.size();
  away_count_ = static_cast<uint32_t>(registry_.clients.size());

  // Quotas are set after recovery, so that a lowered one takes nothing away.
  for (size_t i = 0; i < registry_.spaces.size(); ++i) {
    registry_.library.set_quota(static_cast<Space>(i), options_.quota_of(registry_.spaces[i].name));
  }
  if (backend != nullptr) {
    engine_.move_to(std::move(backend), library().tables());
  } else {
    engine_.set_tables(library().tables());
  }
  committer_ = std::make_unique<Committer>(disk, reader, recovered, registry_, engine_.open_logs(), options_);
}

std::optional<Space> Runtime::find_space(const std::string& name) const {
  const auto found = std::ranges::find(registry_.spaces, name, &Namespace::name);
  if (found == registry_.spaces.end()) return std::nullopt;
  return static_cast<Space>(found - registry_.spaces.begin());
}

Space Runtime::space(const std::string& name) {
  if (const std::optional<Space> space = find_space(name)) return *space;
  return registry_.add_space(name, options_.quota_of(name), [this] {
    engine_.set_tables(library().tables());
    if (committer_) committer_->note_space();
  });
}

program::Loaded Runtime::load(Space space, const program::Program& program, std::string_view text) {
  return registry_.load(space, program, text, [this] {
    engine_.set_tables(library().tables());
    if (committer_) committer_->note_program();
  });
}

void Runtime::unload(const program::Version& version) {
  registry_.library.unload(version, [this] {
    engine_.set_tables(library().tables());
    if (committer_) committer_->note_unloading();
  });
}

size_t Runtime::free_unused() {
  const std::vector<uint32_t> unused = version_collector_.reap();
  if (unused.empty()) return 0;
  for (const program::Version& version : library().versions()) {
    if (committer_ && std::ranges::count(unused, version.index) > 0) committer_->note_freeing(version);
  }
  registry_.free(unused);
  engine_.set_tables(library().tables());
  return unused.size();
}

uint32_t Runtime::attach(Space space, uint64_t id, std::span<shm::Segment> segments) {
  const uint32_t quota = library().quota(space).clients;
  const auto in_space = [space](const auto& entry) { return entry.second.space == space; };
  if (quota < limits::kClients && std::ranges::count_if(registry_.clients, in_space) >= quota) {
    throw std::length_error(fmt::format("your namespace has its quota of {} clients", quota));
  }
  Client client{id, space, std::vector<Rings>(shards())};
  if (committer_) client.make_outboxes();
  const uint32_t port = engine_.attach(segments, space, client.outboxes);
  client.name_rings(engine_.handle_of(port));
  for (Rings& rings : client.rings) rings.start(segments[rings.shard]);
  const Client& added = registry_.clients[port] = std::move(client);
  try {
    if (committer_) committer_->note_client(added);
  } catch (...) {
    engine_.detach(port);  // The caller's segments are about to go.
    throw;
  }
  return port;
}

std::optional<uint32_t> Runtime::attach_again(Space space, uint64_t id, std::span<shm::Segment> segments) {
  for (auto& [port, client] : registry_.clients) {
    if (client.id != id || client.space != space || !client.is_away()) continue;
    engine_.give_segments(port, segments);
    for (Rings& rings : client.rings) rings.reattach(segments[rings.shard]);
    --away_count_;
    return port;
  }
  return std::nullopt;
}

void Runtime::detach(uint32_t port) {
  const Client& client = registry_.clients.at(port);
  if (committer_) committer_->note_departure(client);
  if (client.is_away()) --away_count_;
  engine_.detach(port);
  registry_.clients.erase(port);
}

std::vector<Runtime::Away> Runtime::away() const {
  std::vector<Away> away;
  for (const auto& [port, client] : registry_.clients) {
    if (client.is_away()) away.push_back({client.id, port});
  }
  return away;
}

bool Runtime::has_client(Space space, uint64_t id) const {
  const auto is_it = [&](const auto& entry) { return entry.second.id == id && entry.second.space == space; };
  return std::ranges::any_of(registry_.clients, is_it);
}

template <typename Launch>
int64_t Runtime::run_with_journal(device::RoundObserver& observer, Launch launch) {
  if (!committer_) return launch(observer);
  CommitObserver committing(*committer_, engine_, observer);
  const int64_t due_ns = launch(committing);
  committer_->flush();
  const int64_t now_ns = options_.host_ns();
  observer.watch(now_ns, true);
  return committer_->is_compacting() ? std::min(due_ns, now_ns) : due_ns;
}

int64_t Runtime::run(device::RoundObserver& observer) {
  return run_with_journal(observer, [this](device::RoundObserver& used) { return engine_.run(used); });
}

int64_t Runtime::run_at(int64_t virtual_now_ns, device::RoundObserver& observer) {
  return run_with_journal(observer,
                          [&](device::RoundObserver& used) { return engine_.run_at(virtual_now_ns, used); });
}

shm::StatusPage::Journal Runtime::journal_figures() const {
  if (!committer_) return {};
  shm::StatusPage::Journal figures = committer_->figures();
  figures.away_clients = away_count_;
  return figures;
}

const shm::Histogram* Runtime::commit_time() const {
  return committer_ ? &committer_->commit_time() : nullptr;
}

const std::vector<journal::SyncedFile>& Runtime::journal_files() const { return committer_->files(); }

}  // namespace agentgpu::core

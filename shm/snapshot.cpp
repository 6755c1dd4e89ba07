#include "shm/snapshot.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <thread>
#include <tuple>

#include "shm/ledger.hpp"

namespace agentgpu::shm {
namespace {

// A daemon that has stopped in the middle of a change is not waited for.
constexpr int kTriesMax = 100;
constexpr std::chrono::milliseconds kNap{1};

// Relaxed: these numbers guard no other memory.
template <typename T>
T read(const T& word) {
  return load(word, std::memory_order_relaxed);
}

template <typename T, size_t N>
std::array<T, N> read(const std::array<T, N>& words) {
  std::array<T, N> copy;
  std::ranges::transform(words, copy.begin(), [](const T& word) { return read(word); });
  return copy;
}

Histogram read(const Histogram& histogram) { return {read(histogram.counts), read(histogram.sum_ns)}; }

template <size_t N>
std::string text_in(const std::array<char, N>& field) {
  return {field.begin(), std::ranges::find(field, '\0')};
}

template <size_t N>
std::string text_in(const std::array<uint64_t, N>& label) {
  return text_in(std::bit_cast<std::array<char, 8 * N>>(read(label)));
}

template <typename T, size_t N>
uint32_t count_of(const std::array<T, N>& /*table*/, const uint32_t& count) {
  return std::min<uint32_t>(read(count), N);
}

std::string space_name(const StatusPage& page, const uint32_t& space) {
  return text_in(page.spaces[read(space) % limits::kSpaces].name);
}

std::vector<Snapshot::Namespace> spaces_of(const StatusPage& page) {
  std::vector<Snapshot::Namespace> spaces;
  for (uint32_t i = 0; i < count_of(page.spaces, page.space_count); ++i) {
    std::string name = text_in(page.spaces[i].name);
    if (name.empty()) continue;
    spaces.push_back(
        {std::move(name), read(page.counters.census.charged[i]), read(page.spaces[i].sessions_max)});
  }
  return spaces;
}

std::vector<Snapshot::Version> versions_of(const StatusPage& page) {
  std::vector<Snapshot::Version> versions;
  for (uint32_t i = 0; i < count_of(page.versions, page.version_count); ++i) {
    const StatusPage::Version& version = page.versions[i];
    if (read(version.number) == 0) continue;
    const uint32_t sessions = read(page.counters.census.versions[i].sessions);
    const uint32_t finals = std::min(read(page.counters.census.versions[i].finals), sessions);
    versions.push_back({space_name(page, version.space), text_in(version.program), read(version.number),
                        read(version.is_current) != 0, read(version.is_compiled) != 0, sessions - finals,
                        finals, std::min(read(page.counters.census.versions[i].orphans), sessions)});
  }
  std::ranges::sort(versions, {}, [](const auto& v) { return std::tie(v.space, v.program, v.number); });
  return versions;
}

std::vector<Snapshot::Route> routes_of(const StatusPage& page) {
  std::vector<Snapshot::Route> routes;
  for (uint32_t i = 1; i < count_of(page.routes, page.route_count); ++i) {
    const RouteCounters& shown = page.counters.routes[i];
    const RouteCounters counters{read(shown.cohorts), read(shown.steps), read(shown.largest)};
    if (counters.cohorts == 0) continue;
    const std::string places = text_in(page.routes[i].label);
    std::string label;
    for (const char c : places) label += c == '\n' ? ", " : std::string_view(&c, 1);
    routes.push_back({i, label, counters, places.substr(0, places.find('\n'))});
  }
  return routes;
}

std::vector<Snapshot::Amount> amounts_of(const StatusPage& page) {
  using Row = AmountTable::Row;
  const AmountTable& table = page.counters.amounts;
  std::vector<Snapshot::Amount> amounts;
  for (uint32_t i = 0; i < count_of(table.rows, table.count); ++i) {
    const Row& row = table.rows[i];
    const auto key = read(row.key);
    const uint64_t space = read(row.space);
    const uint64_t sum = std::accumulate(key.begin(), key.end(), uint64_t{1}, Row::checksum_with);
    if (Row::checksum_with(sum, space) != read(row.checksum)) continue;
    amounts.push_back({text_in(page.spaces[space % limits::kSpaces].name), text_in(key), read(row.spent),
                       read(row.held), read(row.holders), read(row.waiting)});
  }
  std::ranges::sort(amounts, [](const Snapshot::Amount& a, const Snapshot::Amount& b) {
    return std::tie(b.waiting, b.holders, a.space, a.key) < std::tie(a.waiting, a.holders, b.space, b.key);
  });
  return amounts;
}

void read_clients_and_queues(const StatusPage& page, Snapshot& snapshot) {
  const Census& census = page.counters.census;
  std::vector<Snapshot::Queue> queues(std::max(count_of(page.queues, page.queue_count), 1U));
  for (size_t i = 1; i < queues.size(); ++i) {
    queues[i] = {space_name(page, page.queues[i].space),
                 text_in(page.queues[i].name),
                 read(census.waiting[i]),
                 0,
                 0,
                 0};
  }
  snapshot.clients.clear();
  for (uint32_t port = 0; port < limits::kClients; ++port) {
    const StatusPage::Client& client = page.clients[port];
    if (read(client.attached) == 0) continue;
    const Census::Worker& worker = census.workers[port];
    const uint32_t served = read(worker.queue);
    Snapshot::Queue& queue = queues[served < queues.size() ? served : 0];
    const Snapshot::Client& added = snapshot.clients.emplace_back(
        Snapshot::Client{port, read(client.pid), read(client.uid), space_name(page, client.space),
                         read(client.attached_ns), read(client.input_slots), read(client.decision_slots),
                         queue.name, read(worker.capacity), read(worker.held)});
    ++queue.workers;
    queue.capacity += added.capacity;
    queue.held += added.held;
  }
  std::erase_if(queues, [](const Snapshot::Queue& queue) { return queue.name.empty(); });
  snapshot.queues = std::move(queues);
}

// False if the daemon changed them meanwhile.
bool read_tables(const StatusPage& page, Snapshot& snapshot) {
  // This and the fence pair with the fence and the release in `StatusWriter::show_definitions`.
  const uint32_t edition = load(page.edition, std::memory_order_acquire);
  snapshot.spaces = spaces_of(page);
  snapshot.versions = versions_of(page);
  snapshot.routes = routes_of(page);
  read_clients_and_queues(page, snapshot);
  std::atomic_thread_fence(std::memory_order_acquire);
  return edition % 2 == 0 && read(page.edition) == edition;
}

Snapshot::Journal journal_of(const StatusPage& page, int64_t clock_offset_ns) {
  const StatusPage::Journal& shown = page.journal;
  StatusPage::Journal figures{read(shown.bytes),          read(shown.commits),
                              read(shown.compactions),    read(shown.away_clients),
                              read(shown.unsynced_bytes), read(shown.unsynced_since_ns)};
  if (figures.unsynced_since_ns != 0) figures.unsynced_since_ns += clock_offset_ns;
  const int64_t lag_ns = figures.unsynced_since_ns == 0 ? 0 : monotonic_ns() - figures.unsynced_since_ns;
  return {text_in(page.state_dir), text_in(page.journal_io), figures, std::max<int64_t>(lag_ns, 0),
          read(page.commit_time)};
}

std::optional<Snapshot::Cluster> cluster_of(const StatusPage::Cluster& shown) {
  std::string url = text_in(shown.url);
  if (url.empty()) return std::nullopt;
  const bool has_leader = read(shown.has_leader) != 0;
  return Snapshot::Cluster{.url = std::move(url),
                           .leader = text_in(shown.leader),
                           .problem = text_in(shown.problem),
                           .term = read(shown.term),
                           .machines = read(shown.machines),
                           .candidates = read(shown.candidates),
                           .lost_commits_ms = read(shown.lost_commits_ms),
                           .date_offset_ns = read(shown.date_offset_ns),
                           .is_leader = has_leader && read(shown.is_leader) != 0,
                           .has_leader = has_leader,
                           .has_database = read(shown.has_database) != 0,
                           .has_asynchronous_standby = read(shown.has_asynchronous_standby) != 0};
}

void move_to_own_clock(Snapshot& snapshot, int64_t offset_ns) {
  snapshot.started_ns += offset_ns;
  snapshot.heartbeat_ns += offset_ns;
  if (snapshot.totals[kLastRoundNs] != 0) snapshot.totals[kLastRoundNs] += offset_ns;
  for (Snapshot::Client& client : snapshot.clients) client.attached_ns += offset_ns;
}

}  // namespace

Snapshot take_snapshot(const StatusPage& page) {
  Snapshot snapshot;
  snapshot.policy = page.policy;
  for (int tries = 0; !read_tables(page, snapshot) && tries < kTriesMax; ++tries)
    std::this_thread::sleep_for(kNap);
  for (int tries = 0; page.policy.has_deadline() && !snapshot.ledger && tries < kTriesMax; ++tries) {
    if (tries > 0) std::this_thread::sleep_for(kNap);
    snapshot.ledger = read_ledger(page.counters.ledger);
  }
  snapshot.started_ns = page.started_ns;
  snapshot.pid = page.pid;
  snapshot.engine = text_in(page.engine);
  snapshot.engine_reason = text_in(page.engine_reason);
  snapshot.socket_loop = text_in(page.socket_loop);
  snapshot.recovered_from = text_in(page.recovered_from);
  snapshot.sessions_max = page.sessions_max;
  snapshot.shards = page.shards;
  snapshot.launches = read(page.launches);
  snapshot.is_parked = read(page.parked) != 0;
  snapshot.is_draining = read(page.draining) != 0;
  snapshot.has_failed_reload = read(page.reload_failed) != 0;
  snapshot.totals = read(page.counters.totals);
  snapshot.amounts = amounts_of(page);
  snapshot.latency = read(page.latency);
  const int64_t clock_offset_ns = read(page.cluster.clock_offset_ns);
  if (page.journal_io.front() != '\0') snapshot.journal = journal_of(page, clock_offset_ns);
  snapshot.heartbeat_ns = read(page.heartbeat_ns);
  snapshot.cluster = cluster_of(page.cluster);
  snapshot.is_from_leader = snapshot.cluster || clock_offset_ns != 0;
  move_to_own_clock(snapshot, clock_offset_ns);
  snapshot.taken_ns = monotonic_ns();
  return snapshot;
}

}  // namespace agentgpu::shm

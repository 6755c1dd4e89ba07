#include "daemon/monitoring/status_writer.hpp"

#include <algorithm>
#include <functional>

#include "daemon/monitoring/status_file.hpp"
#include "shm/ledger.hpp"

namespace agentgpu::daemon {
namespace {

// Relaxed: these numbers guard no other memory.
template <typename T>
T read(const T& word) {
  return shm::load(word, std::memory_order_relaxed);
}

// For structures whose members are all of one size.
template <typename Word = uint32_t, typename T>
void copy_words(T& to, const T& from) {
  for (size_t i = 0; i < sizeof(T) / sizeof(Word); ++i)
    show(reinterpret_cast<Word*>(&to)[i], read(reinterpret_cast<const Word*>(&from)[i]));
}

// Shows one number for all shards. `word_in(counters)` says which.
template <typename WordIn, typename Combine = std::plus<>>
void merge(shm::Counters& shown, std::span<const shm::Counters> shards, WordIn word_in,
           Combine combine = {}) {
  auto value = read(word_in(shards.front()));
  for (const shm::Counters& shard : shards.subspan(1)) value = combine(value, read(word_in(shard)));
  show(word_in(shown), value);
}

// A table's count never falls, so that unused entries are still overwritten.
void raise(uint32_t& count, size_t least) {
  show(count, std::max(read(count), static_cast<uint32_t>(least)));
}

}  // namespace

StatusWriter::StatusWriter(const std::string& path, const Facts& facts)
    : StatusWriter(draft_status_file(path), facts) {
  publish_status_file(path);
}

StatusWriter::StatusWriter(const shm::Descriptor& file, const Facts& facts)
    : page_(file, shm::Access::kReadWrite) {
  page_->layout_version = shm::kStatusVersion;
  page_->pid = ::getpid();
  write_text(page_->engine, facts.engine);
  write_text(page_->engine_reason, facts.engine_reason);
  write_text(page_->socket_loop, "epoll");
  write_text(page_->journal_io, facts.journal_io);
  write_text(page_->state_dir, facts.state_dir);
  write_text(page_->recovered_from, facts.recovered_from);
  page_->started_ns = page_->heartbeat_ns = shm::monotonic_ns();
  page_->sessions_max = facts.sessions_max;
  page_->shards = facts.shards;
  page_->policy = facts.policy;
  page_->parked = 1;
}

void StatusWriter::show_reload(bool has_failed) { show(page_->reload_failed, has_failed ? 1 : 0); }

void StatusWriter::show_launch() {
  show(page_->launches, ++launches_);
  show(page_->parked, 0);
}

void StatusWriter::show_parked(int64_t now_ns) {
  show(page_->parked, 1);
  show(page_->heartbeat_ns, now_ns);
}

void StatusWriter::show_counters(std::span<const shm::Counters> shards) {
  shm::Counters& shown = page_->counters;
  show_totals(shards);
  for (uint32_t i = 0; i < read(page_->version_count); ++i) {
    merge(
        shown, shards, [i](auto& c) -> auto& { return c.census.versions[i].sessions; });
    merge(
        shown, shards, [i](auto& c) -> auto& { return c.census.versions[i].finals; });
    merge(
        shown, shards, [i](auto& c) -> auto& { return c.census.versions[i].orphans; });
  }
  for (uint32_t i = 0; i < read(page_->queue_count); ++i)
    merge(
        shown, shards, [i](auto& c) -> auto& { return c.census.waiting[i]; });
  for (uint32_t i = 0; i < read(page_->space_count); ++i)
    merge(
        shown, shards, [i](auto& c) -> auto& { return c.census.charged[i]; });
  show_ledger(shards);
  show_amounts(shards.front().amounts);
  for (uint32_t i = 0; i < read(page_->route_count); ++i) {
    merge(
        shown, shards, [i](auto& c) -> auto& { return c.routes[i].cohorts; });
    merge(
        shown, shards, [i](auto& c) -> auto& { return c.routes[i].steps; });
    merge(
        shown, shards, [i](auto& c) -> auto& { return c.routes[i].largest; }, std::ranges::max);
  }
}

// The times are those of the shard that is furthest behind, so that one stuck shard stops the heartbeat.
void StatusWriter::show_totals(std::span<const shm::Counters> shards) {
  shm::Counters& shown = page_->counters;
  const auto total = [](size_t i) {
    return [i](auto& c) -> auto& { return c.totals[i]; };
  };
  static_assert(shm::kTimerLagNs + 2 == shm::kCounterCount, "all before the two times add up");
  for (size_t i = 0; i < shm::kTimerLagNs; ++i) merge(shown, shards, total(i));
  merge(shown, shards, total(shm::kTimerLagNs), std::ranges::max);
  merge(shown, shards, total(shm::kLastRoundNs), std::ranges::min);
  show(page_->heartbeat_ns,
       std::max(read(page_->heartbeat_ns), static_cast<int64_t>(read(shown.totals[shm::kLastRoundNs]))));
}

void StatusWriter::show_ledger(std::span<const shm::Counters> shards) {
  shm::Ledger::Entries sums{};
  for (const shm::Counters& shard : shards) {
    const auto entries = shm::read_ledger(shard.ledger);
    if (!entries) return;
    for (size_t i = 0; i < shm::kMarginNs; ++i) sums[i] += (*entries)[i];
    sums[shm::kMarginNs] = std::max(sums[shm::kMarginNs], (*entries)[shm::kMarginNs]);
  }
  shm::write_ledger(page_->counters.ledger, sums);
}

void StatusWriter::show_amounts(const shm::AmountTable& amounts) {
  shm::AmountTable& shown = page_->counters.amounts;
  // Pairs with the release in `AmountRows::show`. A later change comes with another edition.
  const uint32_t edition = shm::load(amounts.edition, std::memory_order_acquire);
  if (edition == read(shown.edition)) return;
  const uint32_t count = read(amounts.count);
  for (uint32_t i = 0; i < count; ++i) copy_words<uint64_t>(shown.rows[i], amounts.rows[i]);
  show(shown.count, count);
  show(shown.edition, edition);
}

void StatusWriter::show_journal(const shm::StatusPage::Journal& journal, const shm::Histogram& commit_time) {
  if (journal.commits != read(page_->journal.commits)) {
    for (size_t i = 0; i < commit_time.counts.size(); ++i)
      show(page_->commit_time.counts[i], commit_time.counts[i]);
    show(page_->commit_time.sum_ns, commit_time.sum_ns);
  }
  show(page_->journal.bytes, journal.bytes);
  show(page_->journal.commits, journal.commits);
  show(page_->journal.compactions, journal.compactions);
  show(page_->journal.away_clients, journal.away_clients);
  show(page_->journal.unsynced_bytes, journal.unsynced_bytes);
  show(page_->journal.unsynced_since_ns, journal.unsynced_since_ns);
}

void StatusWriter::add_latency(int64_t ns) {
  latency_.add(ns);
  const uint32_t bucket = shm::Histogram::bucket_of(ns);
  show(page_->latency.counts[bucket], latency_.counts[bucket]);
  show(page_->latency.sum_ns, latency_.sum_ns);
}

void StatusWriter::show_draining(bool is_draining) { show(page_->draining, is_draining ? 1 : 0); }

void StatusWriter::show_definitions(const core::Runtime& runtime) {
  const program::Library& library = runtime.library();
  const uint32_t edition = read(page_->edition);
  show(page_->edition, edition + 1);
  // This and the release below pair with the fence and the acquire in `take_snapshot`.
  std::atomic_thread_fence(std::memory_order_release);
  raise(page_->space_count, runtime.spaces().size());
  for (uint32_t i = 0; i < runtime.spaces().size(); ++i) {
    show_label(page_->spaces[i].name, runtime.spaces()[i].name);
    const uint32_t quota = library.quota(static_cast<core::Space>(i)).sessions;
    show(page_->spaces[i].sessions_max, std::min(quota, static_cast<uint32_t>(page_->sessions_max)));
  }
  show_versions(library);
  show_queues(library);
  const std::vector<std::string>& labels = library.route_labels();
  raise(page_->route_count, labels.size());
  for (size_t i = 0; i < labels.size(); ++i) show_label(page_->routes[i].label, labels[i]);
  show_counters(runtime.counters());
  shm::store(page_->edition, edition + 2, std::memory_order_release);
}

void StatusWriter::show_versions(const program::Library& library) {
  raise(page_->version_count, library.tables().versions.size());
  for (uint32_t i = 0; i < read(page_->version_count); ++i) show(page_->versions[i].number, 0);
  for (const program::Version& version : library.versions()) {
    shm::StatusPage::Version& shown = page_->versions[version.index];
    show_label(shown.program, version.outline.name);
    show(shown.number, version.number);
    show(shown.space, version.space);
    show(shown.is_current, library.is_current(version) ? 1 : 0);
    show(shown.is_compiled, version.compiled != nullptr ? 1 : 0);
  }
}

// A queue keeps its number when its last program has gone, but is then left without a name here.
void StatusWriter::show_queues(const program::Library& library) {
  raise(page_->queue_count, library.tables().queue_count + 1);
  for (uint32_t i = 0; i < read(page_->queue_count); ++i) show(page_->queues[i].name[0], 0);
  for (const device::StateEntry& state : library.tables().states) {
    if (state.queue == 0 || read(page_->queues[state.queue].name[0]) != 0) continue;
    const program::NameRecord& name = *library.names().queue(state.queue);
    show_label(page_->queues[state.queue].name, name.text);
    show(page_->queues[state.queue].space, name.space);
  }
}

shm::Descriptor StatusWriter::copy() const {
  shm::Descriptor file = shm::create_memfd("agentgpu-status", sizeof(shm::StatusPage));
  *shm::Mapped<shm::StatusPage>(file, shm::Access::kReadWrite) = *page_;
  return file;
}

// Only the caller's thread changes the tables and who is attached, so those need no care.
shm::Descriptor StatusWriter::copy_for(core::Space space) const {
  shm::Descriptor file = shm::create_memfd("agentgpu-status", sizeof(shm::StatusPage));
  const shm::Mapped<shm::StatusPage> copy(file, shm::Access::kReadWrite);
  const shm::Census& census = page_->counters.census;
  shm::Census& own = copy->counters.census;
  copy->layout_version = shm::kStatusVersion;
  copy->policy = shm::kDefaultPolicy;
  copy->heartbeat_ns = read(page_->heartbeat_ns);
  copy->draining = page_->draining;
  copy->space_count = space + 1;
  copy->spaces[space] = page_->spaces[space];
  own.charged[space] = read(census.charged[space]);
  for (uint32_t i = 0; i < page_->version_count; ++i) {
    if (page_->versions[i].space != space) continue;
    copy->version_count = i + 1;
    copy->versions[i] = page_->versions[i];
    copy_words(own.versions[i], census.versions[i]);
  }
  for (uint32_t i = 1; i < page_->queue_count; ++i) {
    if (page_->queues[i].space != space || page_->queues[i].name[0] == 0) continue;
    copy->queue_count = i + 1;
    copy->queues[i] = page_->queues[i];
    own.waiting[i] = read(census.waiting[i]);
  }
  for (uint32_t port = 0; port < limits::kClients; ++port) {
    if (page_->clients[port].attached == 0 || page_->clients[port].space != space) continue;
    copy_words(copy->clients[port], page_->clients[port]);
    copy_words(own.workers[port], census.workers[port]);
  }
  return file;
}

void StatusWriter::show_client(uint32_t port, const shm::StatusPage::Client& client) {
  shm::StatusPage::Client& shown = page_->clients[port];
  copy_words(page_->counters.census.workers[port], {});
  show(shown.input_slots, 0);
  show(shown.decision_slots, 0);
  show(shown.pid, client.pid);
  show(shown.uid, client.uid);
  show(shown.space, client.space);
  show(shown.attached_ns, client.attached_ns);
  show(shown.attached, client.attached);
}

void StatusWriter::show_rings(uint32_t port, std::span<const shm::Segment> segments,
                              std::span<const shm::Counters> shards) {
  shm::Census::Worker& worker = page_->counters.census.workers[port];
  show(worker.queue, read(shards.front().census.workers[port].queue));
  show(worker.capacity, read(shards.front().census.workers[port].capacity));
  merge(
      page_->counters, shards, [port](auto& c) -> auto& { return c.census.workers[port].held; });
  const auto depth = [](const auto& ring) {
    // Acquire, so that the tail is read after it, and is no less.
    const uint32_t head = shm::load(ring.head, std::memory_order_acquire);
    return std::min(read(ring.tail) - head, static_cast<uint32_t>(ring.slots.size()));
  };
  uint32_t inputs = 0;
  uint32_t decisions = 0;
  for (const shm::Segment& segment : segments) {
    inputs = std::max(inputs, depth(segment.inputs));
    decisions = std::max(decisions, depth(segment.decisions));
  }
  show(page_->clients[port].input_slots, inputs);
  show(page_->clients[port].decision_slots, decisions);
}

}  // namespace agentgpu::daemon

#include "core/durable/committer.hpp"

#include <algorithm>

#include "shm/atomics.hpp"

namespace agentgpu::core {
namespace {

// While the engine is busy, a block keeps filling until it has this size or age.
constexpr size_t kGroupBytes = 128 << 10;
constexpr int64_t kGroupNs = 100'000;
// An idle engine commits a block of a few steps itself, rather than through another thread.
constexpr size_t kSmallBytes = 1024;
// Beyond this the engine waits for the disk. Only timers can get so far ahead of it.
constexpr size_t kFillingBytesMax = 8 << 20;
// An idle engine sleeps this long on a commit, which frees its core for the thread that does the write.
constexpr int64_t kIdleWaitNs = 50'000;
constexpr int64_t kForever = -1;

// Compaction starts when a file is this many percent of the live state. A restart must apply every change in
// it, so more would make that slower, and less would write more for each event. The sweep copies
// `kSweptPerStep` sessions for each update that is logged, so the new file ends at up to about 1.5 times the
// live state.
constexpr uint64_t kCompactionPercent = 210;
constexpr uint32_t kSweptPerStep = 2;
constexpr uint64_t kLeaseBytes = 48;

}  // namespace

Committer::Committer(journal::Disk& disk, const journal::Reader& reader, const Recovered& recovered,
                     Registry& registry, std::span<device::ChangeLog> logs, const Options& options)
    : registry_(registry),
      options_(options),
      pairing_(options.pair(recovered.mark)),
      writer_(disk, reader),
      now_ns_(recovered.now_ns),
      last_run_(recovered.last_run),
      clock_offset_ns_(arithmetic::subtract(recovered.now_ns, options.host_ns())),
      registry_bytes_(recovered.registry_bytes),
      image_sizes_(recovered.image_sizes) {
  for (uint32_t shard = 0; shard < logs.size(); ++shard)
    shard_logs_.push_back(
        {&logs[shard], shard, recovered.live[shard].sessions, recovered.live[shard].leases});
  const bool is_whole = reader.is_empty() ? registry.spaces.empty() : recovered.is_newest_file_whole;
  if (reader.is_empty()) begin_file(is_whole);
  filling_.records.start();
  for (const uint32_t handle : recovered.dismissed) filling_.records.departure(handle);
  note_evictions(recovered.evicted);
  if (is_whole) {
    writer_.remove_older_files();
  } else {
    begin_sweep();
  }
  // After the sweep's namespaces, which may be the first in a file that will stand alone.
  for (const program::NameRecord& name : recovered.freed_names) filling_.records.name(name);
  if (pairing_ != nullptr) commit_all();  // The store counts on finding its mark here.
  writer_.mark_end();
}

bool Committer::advance() {
  const bool is_busy = drain();
  const bool is_full = filling_.records.bytes() > kFillingBytesMax;
  bool delivered = is_in_flight_ && finish_commit(is_full ? kForever : is_busy ? 0 : kIdleWaitNs);
  if (is_in_flight_) return false;
  if (needs_new_file()) {
    commit_all();
    begin_file(false);
    begin_sweep();
    delivered = true;
  }
  if (filling_.records.bytes() == 0) {
    if (!delivered) writer_.mark_end();  // Sleeping clients are woken first.
  } else if (!delivered && !is_busy && filling_.records.bytes() <= kSmallBytes) {
    commit_all();
    delivered = true;
  } else if (!delivered && (!is_busy || is_group_full())) {
    start_commit();
  }
  return delivered;
}

void Committer::flush() {
  while (drain()) {
  }
  commit_all();
  if (needs_new_file()) {
    begin_file(false);
    begin_sweep();
  }
  writer_.mark_end();
}

void Committer::note_space() {
  filling_.records.space(static_cast<device::Space>(registry_.spaces.size() - 1),
                         registry_.spaces.back().name);
}

void Committer::note_program() {
  const program::Version& version = registry_.library.versions().back();
  for (const program::NameRecord& name : registry_.library.names().draft()) filling_.records.name(name);
  filling_.records.program(version);
  registry_bytes_ += version.text_bytes;
  commit_all();
}

void Committer::note_unloading() {
  for (const program::NameRecord& name : registry_.library.names().draft()) filling_.records.name(name);
  commit_all();
}

void Committer::note_freeing(const program::Version& version) {
  filling_.records.freeing(version);
  registry_bytes_ -= std::min<uint64_t>(registry_bytes_, version.text_bytes);
}

void Committer::note_client(const Client& client) {
  filling_.records.client(client);
  for (const Rings& rings : client.rings) filling_.records.rings(rings, 0);
  commit_all();
}

void Committer::note_departure(const Client& client) { filling_.records.departure(client.handle()); }

// Recovery advances the clock by the time since this date, so both must be current. The last round may be
// hours old.
void Committer::note_clock(Encoder& records) const {
  const int64_t now_ns = std::max(now_ns_, arithmetic::add(options_.host_ns(), clock_offset_ns_));
  records.clock(std::min(now_ns, record::kNowNsMax), options_.wall_ns(), last_run_);
}

// Without these records the sessions would be back after the next start, perhaps in a version that has been
// freed since.
void Committer::note_evictions(std::span<const device::Erasure> erasures) {
  if (erasures.empty()) return;
  note_clock(filling_.records);
  for (const device::Erasure& erasure : erasures) records_with_room().erasure(erasure);
}

shm::StatusPage::Journal Committer::figures() const {
  shm::StatusPage::Journal figures{};
  figures.commits = commits_;
  figures.compactions = compactions_;
  figures.unsynced_bytes = filling_.records.bytes() + in_flight_.records.bytes();
  figures.unsynced_since_ns = in_flight_.begun_ns != 0 ? in_flight_.begun_ns : filling_.begun_ns;
  for (const journal::SyncedFile& file : files()) figures.bytes += file.bytes;
  return figures;
}

// Returns whether any log had new pages. No key is in two shards, so their order doesn't matter.
bool Committer::drain() {
  bool has_any = false;
  for (ShardLog& shard_log : shard_logs_) has_any |= drain(shard_log);
  return has_any;
}

bool Committer::drain(ShardLog& shard_log) {
  // Pairs with the release in `ChangeLogWriter::hand_over`: the pages and their decisions are written.
  const uint32_t filled = shm::load(shard_log.log->filled, std::memory_order_acquire);
  AGENTGPU_ASSERT(filled - shard_log.drained <= device::ChangeLog::kPages);
  if (shard_log.drained == filled) return false;
  for (; shard_log.drained != filled; ++shard_log.drained)
    encode(shard_log, shard_log.log->pages[shard_log.drained % device::ChangeLog::kPages]);
  // Pairs with the acquire in `ChangeLogWriter::poll`: we have read what the team may now overwrite.
  shm::store(shard_log.log->drained, shard_log.drained, std::memory_order_release);
  return true;
}

// A round is never split over two blocks, so it is on disk whole or not at all.
void Committer::encode(ShardLog& shard_log, const device::ChangeLogPage& page) {
  const device::ChangeLogPage::Summary round = page.summary;
  now_ns_ = std::max(now_ns_, round.now_ns);
  last_run_ = std::max(last_run_, round.last_run);
  Encoder& records = filling_.records;
  if (records.bytes() == 0) filling_.first_round_ns = now_ns_;
  if (filling_.begun_ns == 0) filling_.begun_ns = options_.host_ns();
  records.clock(round.now_ns, options_.wall_ns(), round.last_run);
  encode_steps(page);
  for (const auto& erasure : std::span(page.erasures).first(round.erasures)) records.erasure(erasure);
  encode_images(page);
  for (const auto& lease : std::span(page.leases).first(round.leases)) records.lease(lease);
  for (uint32_t i = 0; i < round.progress; ++i) {
    const device::RingPositions& progress = page.progress[i];
    Rings& rings = registry_.clients.at(device::port_of(progress.handle)).rings[shard_log.shard];
    AGENTGPU_ASSERT(progress.handle == rings.logged.handle);
    AGENTGPU_ASSERT(progress.input_head - rings.logged.input_head <= limits::kInputSlots);
    const uint32_t slots = progress.decision_tail - rings.logged.decision_tail;
    rings.log(progress, page.waiting[i]);
    rings.update_read_head();
    records.rings(rings, std::min(slots, limits::kDecisionSlots));
    filling_.progress.emplace_back(&rings, progress);
  }
  shard_log.live_sessions = round.live_sessions;
  shard_log.live_leases = round.live_leases;
  shard_log.swept += round.swept;
  if (round.ended_sweep == 0) return;
  AGENTGPU_ASSERT(shard_log.is_sweeping && round.ended_sweep == sweeps_);
  shard_log.is_sweeping = false;
  if (std::ranges::any_of(shard_logs_, &ShardLog::is_sweeping)) return;
  records.whole();
  filling_.ends_sweep = true;
}

// Merges the notes and the changes, so that each session's steps are in order.
void Committer::encode_steps(const device::ChangeLogPage& page) {
  uint32_t done = 0;
  const auto encode_changes = [&](uint32_t end) {
    if (end <= done) return;
    filling_.updates += filling_.records.changes(std::span(page.changes).subspan(done, end - done));
    done = end;
  };
  for (const device::Note& note : std::span(page.notes).first(page.summary.notes)) {
    encode_changes(note.change_units_before);
    filling_.records.step(note);
  }
  encode_changes(page.summary.change_units);
}

void Committer::encode_images(const device::ChangeLogPage& page) {
  uint32_t images = 0;
  for (uint32_t unit = 0; unit < page.summary.image_units; ++images) {
    const auto& image = reinterpret_cast<const device::Image&>(page.images[unit]);
    AGENTGPU_ASSERT(image.session.is(device::Session::kLive) &&
                    unit + image.units() <= page.summary.image_units);
    const size_t before = filling_.records.bytes();
    filling_.records.session(image);
    if (image.with_key) image_sizes_.add(filling_.records.bytes() - before);
    unit += image.units();
  }
  filling_.updates += images + page.summary.leases - page.summary.swept;
}

bool Committer::is_group_full() const {
  return filling_.records.bytes() >= kGroupBytes || now_ns_ - filling_.first_round_ns >= kGroupNs;
}

std::span<char> Committer::take_block() {
  AGENTGPU_ASSERT(!is_in_flight_ && in_flight_.records.bytes() == 0 && in_flight_.progress.empty());
  if (pairing_ != nullptr && pairing_->store_commits != marked_commits_) mark(filling_.records);
  std::swap(filling_, in_flight_);
  taken_ns_ = options_.host_ns();
  if (is_sweeping_) request_images(kSweptPerStep * in_flight_.updates);
  return in_flight_.records.block();
}

void Committer::start_commit() {
  writer_.start(take_block());
  is_in_flight_ = true;
}

bool Committer::finish_commit(int64_t wait_ns) {
  if (!writer_.finish(wait_ns)) return false;
  is_in_flight_ = false;
  deliver();
  return true;
}

void Committer::deliver() {
  AGENTGPU_ASSERT(!is_in_flight_ && in_flight_.records.bytes() > 0);
  ++commits_;
  if (pairing_ != nullptr) pairing_->blocks = writer_.last_sequence();
  // Relaxed: it guards no other memory.
  for (const ShardLog& shard_log : shard_logs_)
    shm::store(shard_log.log->commits, static_cast<uint32_t>(commits_), std::memory_order_relaxed);
  commit_time_.add(options_.host_ns() - taken_ns_);
  for (const auto& [rings, progress] : in_flight_.progress) rings->deliver(progress);
  if (in_flight_.ends_sweep) {
    AGENTGPU_ASSERT(is_sweeping_);
    writer_.remove_older_files();
    is_sweeping_ = false;
    ++compactions_;
    if (pairing_ != nullptr) pairing_->purges_done = sweep_purges_;
  }
  in_flight_.records.clear();
  in_flight_.progress.clear();
  in_flight_.begun_ns = 0;
  in_flight_.updates = 0;
  in_flight_.ends_sweep = false;
}

void Committer::commit_all() {
  if (is_in_flight_) finish_commit(kForever);
  if (filling_.records.bytes() == 0) return;
  writer_.commit(take_block());
  deliver();
}

// Commits the block if it is full, so this is only for records that need not reach the disk together.
Encoder& Committer::records_with_room() {
  if (filling_.records.bytes() > kFillingBytesMax) commit_all();
  return filling_.records;
}

void Committer::mark(Encoder& records) {
  marked_commits_ = pairing_->store_commits;
  records.mark({pairing_->folder, pairing_->start, marked_commits_});
}

bool Committer::needs_new_file() const {
  if (is_sweeping_) return false;
  if (pairing_ != nullptr && pairing_->purges_wanted != sweep_purges_) return true;
  uint64_t live_bytes = registry_bytes_;
  for (const ShardLog& shard_log : shard_logs_)
    live_bytes += shard_log.live_sessions * image_sizes_.mean() + shard_log.live_leases * kLeaseBytes;
  return files().back().bytes > options_.compaction.slack_bytes + live_bytes * kCompactionPercent / 100;
}

void Committer::begin_file(bool is_whole) {
  AGENTGPU_ASSERT(!is_in_flight_ && filling_.records.bytes() == 0);
  Encoder first(registry_);
  note_clock(first);
  if (pairing_ != nullptr) {
    mark(first);
    sweep_purges_ = pairing_->purges_wanted;
  }
  if (is_whole) first.whole();
  writer_.begin_file(first.block());
}

// All that is logged is on disk, so these records only repeat the journal, and a crash may cut them anywhere.
void Committer::begin_sweep() {
  AGENTGPU_ASSERT(!is_sweeping_ && !is_in_flight_ && filling_.progress.empty());
  const uint64_t bytes_before = files().back().bytes;
  for (size_t i = 0; i < registry_.spaces.size(); ++i) {
    const auto space = static_cast<device::Space>(i);
    records_with_room().space(space, registry_.spaces[i].name);
    for (const program::NameRecord& name : std::span(registry_.library.names().of(space)).subspan(1)) {
      if (!name.text.empty()) records_with_room().name(name);
    }
  }
  for (const program::Version& version : registry_.library.versions()) records_with_room().program(version);
  for (auto& [port, client] : registry_.clients) {
    records_with_room().client(client);
    for (Rings& rings : client.rings) {
      rings.update_read_head();
      filling_.records.rings(rings, rings.logged.decision_tail - rings.read_head);
    }
  }
  registry_bytes_ = files().back().bytes - bytes_before + filling_.records.bytes();

  image_sizes_ = {};
  is_sweeping_ = true;
  ++sweeps_;
  for (ShardLog& shard_log : shard_logs_) {
    shard_log.swept = 0;
    shard_log.is_sweeping = true;
  }
  request_images(0);
}

void Committer::request_images(uint32_t more_images) {
  const auto sweepers = static_cast<uint32_t>(std::ranges::count_if(shard_logs_, &ShardLog::is_sweeping));
  for (const ShardLog& shard_log : shard_logs_) {
    if (!shard_log.is_sweeping) continue;
    const uint32_t most =
        shard_log.swept + shm::share_of(std::max(more_images, options_.compaction.images_min), sweepers);
    // It guards no other memory.
    shm::store(shard_log.log->sweep_request, uint64_t{sweeps_} << 32 | most, std::memory_order_relaxed);
  }
}

}  // namespace agentgpu::core

#include "cluster/transfer.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <condition_variable>
#include <fstream>
#include <mutex>

#include "cluster/database/compression.hpp"
#include "cluster/database/journal_table.hpp"
#include "cluster/database/membership.hpp"
#include "cluster/database/schema.hpp"
#include "cluster/random.hpp"
#include "journal/format.hpp"
#include "journal/memory_disk.hpp"
#include "shm/atomics.hpp"
#include "shm/protocol.hpp"
#include "store/schema.hpp"

namespace agentgpu::cluster {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kLeaseMs = 5000;
constexpr auto kRenewalPeriod = 1s;
constexpr uint32_t kPagesAtOnce = 1024;
constexpr size_t kJournalBytesAtOnce = 4 << 20;
// The last statement of a download looks at every page's row, and may have nothing to send meanwhile.
constexpr int64_t kScanNs = 600'000'000'000;

void refuse_running_machines(Connection& connection) {
  for (const Machine& machine : list_machines(connection)) {
    if (!machine.is_alive) continue;
    throw std::runtime_error(fmt::format(
        "{} is in use by the machine {}. Stop all its machines first; one that was killed counts until its "
        "lease ends",
        connection.url().shown(), machine.name));
  }
}

// A failure needs no report: the writes are fenced, and a lease ends by itself.
void renew_until_stopped(const std::stop_token& stop, Connection connection, int64_t token) try {
  std::mutex mutex;
  std::condition_variable_any never;
  for (std::unique_lock lock(mutex); !stop.stop_requested();) {
    renew_lease(connection, token, kLeaseMs, false);
    never.wait_for(lock, stop, kRenewalPeriod, [] { return false; });
  }
  release_lease(connection, token, false);
} catch (const DatabaseError&) {  // NOLINT(bugprone-empty-catch)
}

[[noreturn]] void refuse_unfinished(const std::string& url) {
  throw std::runtime_error(
      fmt::format("{} holds an import that has not finished; run `agentgpuctl cluster import` again", url));
}

// One statement sees one moment, but its result must fit in memory. So the pages are read beforehand, and
// that statement brings only those that have been written since. No transaction stays open.
class Download {
 public:
  Download(const Url& url, journal::Disk& folder)
      : connection_(url, {.silence_ns = kScanNs}), url_(url.shown()) {
    require_cluster(connection_);
    store_ = folder.create(std::string(store::kFileName));
  }

  std::unique_ptr<journal::Disk> run(const Pause& pause) && {
    const Result start = connection_.run(
        "SELECT pg_snapshot_xmin(pg_current_snapshot())::text, pg_postmaster_start_time()::text");
    read_pages(pause);
    // An age that has wrapped around only adds a page that has not changed.
    const Result rest = connection_.run(
        "SELECT 0 AS part, id AS file, 0::bigint AS number, 0::bigint, NULL::bytea, name FROM @.journal_files"
        "  WHERE name IS NOT NULL"
        " UNION ALL SELECT 1, id, number, start, bytes, name FROM @.journal_files"
        "  JOIN @.journal_writes ON file = id WHERE name IS NOT NULL AND number > 0"
        " UNION ALL SELECT 2, 0, number, 0, bytes, NULL FROM @.store_pages WHERE age(xmin) <= "
        "age($1::xid8::xid)"
        " UNION ALL SELECT 3, 0, number, page_count, changes, NULL FROM @.store_log"
        " UNION ALL SELECT 4, 0, 0, 0, NULL, pg_postmaster_start_time()::text ORDER BY part, file, number",
        start.bytes(0, 0));
    if (rest.bytes(rest.rows() - 1, kName) != start.bytes(0, 1))
      throw DatabaseError(url_ + ": the server has changed during the export; run it again");
    for (int row = 0; row + 1 < rest.rows(); ++row) take(rest, row);
    finish_store();
    return std::move(journal_);
  }

 private:
  enum Part : uint8_t { kFile, kWrite, kPage, kLog };
  enum Column : uint8_t { kPart, kId, kNumber, kStartOrCount, kBytes, kName };
  struct JournalFile {
    std::unique_ptr<journal::File> file;
    int64_t writes = 0;
    uint64_t bytes = 0;
  };

  void read_pages(const Pause& pause) {
    for (int64_t next = 0;; pause()) {
      const Result found = connection_.run(
          "SELECT number, bytes FROM @.store_pages WHERE number >= $1 ORDER BY number LIMIT $2", next,
          kPagesAtOnce);
      if (found.rows() == 0) return;
      for (int row = 0; row < found.rows(); ++row) write_page(found.integer(row, 0), found.bytes(row, 1));
      next = found.integer(found.rows() - 1, 0) + 1;
    }
  }

  void take(const Result& rows, int row) {
    const int64_t number = rows.integer(row, kNumber);
    const std::string_view bytes = rows.bytes(row, kBytes);
    switch (rows.integer(row, kPart)) {
      case kFile:
        if (rows.bytes(row, kName) == kImportMarker) refuse_unfinished(url_);
        files_[rows.integer(row, kId)].file = journal_->create(std::string(rows.bytes(row, kName)));
        return;
      case kWrite: return take_write(rows, row);
      case kPage: return write_page(number, bytes);
      default:
        if (number != last_logged_.value_or(number - 1) + 1 || !apply_changes(bytes, logged_))
          damaged(fmt::format("row {} of the store's log is damaged", number));
        last_logged_ = number;
        page_count_ = rows.integer(row, kStartOrCount);
    }
  }

  void take_write(const Result& rows, int row) {
    JournalFile& to = files_.at(rows.integer(row, kId));
    const auto start = static_cast<uint64_t>(rows.integer(row, kStartOrCount));
    if (rows.integer(row, kNumber) != ++to.writes || start > to.bytes)
      damaged(fmt::format("rows of {} are missing", rows.bytes(row, kName)));
    if (rows.is_null(row, kBytes)) return to.file->truncate(to.bytes = start);
    std::string room;
    const std::optional<std::string_view> written = decompress(rows.bytes(row, kBytes), room);
    if (!written) damaged(fmt::format("row {} of {} is damaged", to.writes, rows.bytes(row, kName)));
    to.file->write(start, *written);
    to.bytes = std::max(to.bytes, start + written->size());
  }

  void write_page(int64_t number, std::string_view bytes) {
    if (number < 0 || bytes.size() != store::kPageBytes)
      damaged(fmt::format("page {} of the store is damaged", number));
    store_->write(number * store::kPageBytes, bytes);
  }

  void finish_store() {
    if (!last_logged_) damaged("the store's log is missing");
    for (const auto& [number, page] : logged_) write_page(number, shm::as_body(page));
    store_->truncate(page_count_ * store::kPageBytes);
    store_->commit(0, "");
  }

  [[noreturn]] void damaged(std::string_view what) const {
    throw store::Damage(fmt::format("in {}, {}", url_, what));
  }

  Connection connection_;
  std::string url_;
  std::unique_ptr<journal::File> store_;
  std::unique_ptr<journal::Disk> journal_ = journal::make_memory_disk();
  std::map<int64_t, JournalFile> files_;
  Pages logged_;
  std::optional<int64_t> last_logged_;
  int64_t page_count_ = 0;
};

bool has_marker(journal::Disk& journal) { return std::ranges::count(journal.list(), kImportMarker) > 0; }

}  // namespace

void require_cluster(Connection& connection) {
  if (!has_cluster(connection))
    throw std::runtime_error(fmt::format("there is no cluster at {}", connection.url().shown()));
}

void refuse_unfinished_import(journal::Disk& journal) {
  if (has_marker(journal)) refuse_unfinished(journal.path());
}

// It has no address, which tells a machine that there is nobody to follow.
ImportLease::ImportLease(const Url& url) : token_(random_id()) {
  Connection connection(url, {});
  open_cluster(connection);
  const Machine importer{random_id(), "", "", ""};
  // An import that was killed has left its lease behind.
  for (const int64_t until_ns = shm::monotonic_ns() + (kLeaseMs + 1000) * 1'000'000;;) {
    refuse_running_machines(connection);
    if (take_lease(connection, importer, {token_, read_lease(connection).token, kLeaseMs})) break;
    if (shm::monotonic_ns() > until_ns)
      throw std::runtime_error(fmt::format("another import or a leader holds the lease of {}", url.shown()));
    std::this_thread::sleep_for(100ms);
  }
  renewer_ = std::jthread(renew_until_stopped, std::move(connection), token_);
}

Import::Import(const Url& url)
    : lease_(url),
      journal_(open_journal_table({url, {}}, lease_.token())),
      pages_({url, {}}, lease_.token()) {}

bool Import::is_unfinished() { return has_marker(*journal_); }

void Import::replace_with(const std::string& folder, const Pause& pause) {
  const std::string marker(kImportMarker);
  if (!is_unfinished()) journal_->create(marker);
  for (const std::string& name : journal_->list()) {
    if (name != marker) journal_->remove(name);
  }
  write_store(store::path_in(folder), pause);
  write_journal(*journal::open_folder(folder, journal::Use::kRead), pause);
  journal_->remove(marker);
}

void Import::write_store(const std::string& path, const Pause& pause) {
  pages_.truncate(0);
  pages_.checkpoint();
  std::ifstream file(path, std::ios::binary);
  store::Page page;
  for (uint32_t number = 0; file.read(reinterpret_cast<char*>(page.data()), page.size());) {
    pages_.write(number, page);
    if (++number % kPagesAtOnce != 0) continue;
    pages_.checkpoint();
    pause();
  }
  if (!file.eof() || file.gcount() != 0) throw journal::DiskError("cannot read all of " + path);
  pages_.checkpoint();
}

void Import::write_journal(journal::Disk& from, const Pause& pause) {
  for (const std::string& name : from.list()) {
    if (!journal::generation_of(name)) continue;
    const journal::Disk::Contents contents = from.read(name);
    const std::unique_ptr<journal::File> file = journal_->create(name);
    for (size_t done = 0; done < contents.bytes.size(); done += kJournalBytesAtOnce) {
      file->commit(done, contents.bytes.substr(done, kJournalBytesAtOnce));
      pause();
    }
  }
}

std::unique_ptr<journal::Disk> download(const Url& url, journal::Disk& folder, const Pause& pause) {
  return Download(url, folder).run(pause);
}

}  // namespace agentgpu::cluster

#include "cluster/database/page_table.hpp"

#include <fmt/core.h>

#include "shm/assert.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::cluster {
namespace {

// A checkpoint holds up the commits behind it for about as long as it takes to write this much.
constexpr size_t kLoggedPagesMax = 512;
constexpr size_t kLogBytesMax = 2 << 20;
constexpr size_t kCachedPagesMax = 16384;  // In each half of the cache.
// Pages that were written together lie together, and a round trip costs more than they do.
constexpr uint32_t kFetchedPages = 16;

}  // namespace

PageTable::PageTable(Connection connection, int64_t token)
    : connection_(std::move(connection)), token_(token) {
  const Result log = connection_.run("SELECT number, page_count, changes FROM @.store_log ORDER BY number");
  if (log.rows() == 0) throw store::Damage(fmt::format("in {}, the store's log is missing", path()));
  first_row_ = log.integer(0, 0);
  for (int row = 0; row < log.rows(); ++row) {
    last_row_ = log.integer(row, 0);
    if (last_row_ != first_row_ + row || !apply_changes(log.bytes(row, 2), logged_))
      throw store::Damage(
          fmt::format("in {}, row {} of the store's log is damaged", path(), first_row_ + row));
    page_count_ = committed_count_ = static_cast<uint32_t>(log.integer(row, 1));
    log_bytes_ += log.bytes(row, 2).size();
  }
}

const store::Page& PageTable::read(uint32_t number) {
  AGENTGPU_ASSERT(number < page_count_);
  for (Pages* const pages : {&written_, &logged_}) {
    if (const auto found = pages->find(number); found != pages->end()) return found->second;
  }
  if (const auto found = recent_.find(number); found != recent_.end()) return found->second;
  age_cache();
  if (auto node = older_.extract(number)) return recent_.insert(std::move(node)).position->second;
  fetch(number);
  return recent_[number];  // SQLite may leave a free page unwritten.
}

void PageTable::fetch(uint32_t number) {
  const uint32_t first = number - number % kFetchedPages;
  const Result found = connection_.run(
      "SELECT number, bytes FROM @.store_pages WHERE number >= $1 AND number < $2"
      " UNION ALL SELECT NULL, NULL FROM @.store_log WHERE number = $3",
      first, first + kFetchedPages, first_row_);
  bool is_current = false;
  for (int row = 0; row < found.rows(); ++row) {
    const auto fetched = static_cast<uint32_t>(found.integer(row, 0));
    if (found.is_null(row, 0)) {
      is_current = true;
    } else if (found.bytes(row, 1).size() != store::kPageBytes) {
      throw store::Damage(fmt::format("in {}, page {} of the store is damaged", path(), fetched));
    } else if (!older_.contains(fetched)) {
      recent_.try_emplace(fetched, shm::body_of<store::Page>(found.bytes(row, 1)));
    }
  }
  // Pages of a later checkpoint, or an earlier one, would look like damage.
  if (!is_current) throw DatabaseError(path() + ": another machine has taken the lease, or commits are lost");
}

void PageTable::age_cache() {
  if (recent_.size() >= kCachedPagesMax) older_ = std::exchange(recent_, {});
}

void PageTable::write(uint32_t number, const store::Page& page) {
  written_[number] = page;
  page_count_ = std::max(page_count_, number + 1);
}

void PageTable::truncate(uint32_t page_count) {
  written_.erase(written_.lower_bound(page_count), written_.end());
  page_count_ = page_count;
}

// A store that has shrunk gets a checkpoint, so that the log never names a page past the end.
void PageTable::commit() {
  if (page_count_ < committed_count_ || logged_.size() + written_.size() > kLoggedPagesMax ||
      log_bytes_ > kLogBytesMax)
    return checkpoint();
  if (written_.empty()) return;
  std::string changes;
  for (const auto& [number, page] : std::exchange(written_, {})) {
    store::Page& before = logged_[number];
    log_changes(changes, number, before, page);
    before = page;
  }
  log_bytes_ += changes.size();
  committed_count_ = page_count_;
  connection_.run("SELECT @.write_store($1, $2, $3, $4)", token_, ++last_row_, page_count_, Blob{changes});
}

void PageTable::checkpoint() {
  written_.merge(logged_);
  logged_.clear();
  truncate(page_count_);
  std::string numbers;
  std::string pages;
  pages.reserve(written_.size() * store::kPageBytes);
  for (const auto& [number, page] : std::exchange(written_, {})) {
    numbers += fmt::format("{}{}", numbers.empty() ? "" : ",", number);
    pages += shm::as_body(page);
    age_cache();
    older_.erase(number);
    recent_[number] = page;
  }
  if (page_count_ < committed_count_) {
    for (Cache* const cache : {&recent_, &older_})
      std::erase_if(*cache, [this](const auto& entry) { return entry.first >= page_count_; });
  }
  connection_.run("SELECT @.checkpoint_store($1, $2, $3, $4, $5::bigint[], $6)", token_, first_row_,
                  ++last_row_, page_count_, "{" + numbers + "}", Blob{pages});
  first_row_ = last_row_;
  committed_count_ = page_count_;
  log_bytes_ = 0;
}

}  // namespace agentgpu::cluster

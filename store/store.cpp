#include "store/store.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <filesystem>
#include <random>

#include "journal/file.hpp"
#include "shm/assert.hpp"
#include "store/identity.hpp"
#include "store/run_table.hpp"
#include "store/schema.hpp"

namespace agentgpu::store {
namespace {

// What one call of the functions that remove things may do.
constexpr int64_t kRemovedBytesMax = 1 << 20;
constexpr int64_t kRemovedRowsMax = 256;
// A row takes about as long as this much data.
constexpr int64_t kWorkOfRow = 1024;

uint64_t random_identity() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

uint64_t hash_of(std::string_view key) { return XXH3_64bits(key.data(), key.size()); }

// Conversations are private, and SQLite gives its log the rights of this file.
shm::Descriptor open_checked(const std::string& folder, const journal::StorePosition& journal) {
  check_pair(folder, journal, read_identity(folder));
  const int file = ::open(path_in(folder).c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) journal::fail("open", path_in(folder), errno);
  return shm::Descriptor(file);
}

std::vector<Id> ids_in(Rows rows) {
  std::vector<Id> ids;
  while (rows.next()) ids.push_back(rows.integer(0));
  return ids;
}

}  // namespace

Store::Store() : database_("", Database::Use::kWrite) { load(); }

Store::Store(const std::string& folder, const journal::StorePosition& journal)
    : file_(open_checked(folder, journal)), database_(path_in(folder), Database::Use::kWrite) {
  has_deleted_data_ = std::filesystem::exists(path_in(folder) + "-wal");  // Only a crash leaves that.
  pair_with(journal);
}

Store::Store(PageFile& pages, const journal::StorePosition& journal) : pages_(&pages), database_(pages) {
  check_pair(pages.path(), journal, read_identity(database_));
  has_deleted_data_ = true;  // Or so the last leader may have.
  pair_with(journal);
}

void Store::pair_with(const journal::StorePosition& journal) {
  load();
  const journal::StorePosition stored = read_identity(database_).mark;
  pairing_.folder = stored.folder != 0 ? stored.folder : random_identity();
  pairing_.start = random_identity();
  pairing_.store_commits = stored.store_commits;
  pairing_.blocks = stored.blocks;
  earlier_start_ = journal.start;
  writing().run("UPDATE folder SET identity = ?, start = ?", pairing_.folder, pairing_.start);
  commit();
  earlier_start_ = pairing_.start;  // The journal has it before any client is served.
}

void Store::load() {
  prepare_to_write(database_);
  last_id_ = database_.integer("SELECT last_id FROM folder").value_or(0);
  purges_owed_ = database_.integer("SELECT purges_owed FROM folder").value_or(0);
  for (Rows rows = database_.query("SELECT id, bytes FROM spaces"); rows.next();)
    spaces_[rows.integer(0)] = {rows.integer(1), rows.integer(1)};
}

Database& Store::writing() {
  if (!std::exchange(is_writing_, true)) database_.run("BEGIN");
  work_ += kWorkOfRow;
  return database_;
}

void Store::commit() {
  if (!std::exchange(is_writing_, false)) return;
  for (auto& [id, space] : spaces_) {
    if (std::exchange(space.stored_bytes, space.bytes) != space.bytes)
      database_.run("UPDATE spaces SET bytes = ? WHERE id = ?", space.bytes, id);
  }
  database_.run(
      "UPDATE folder SET earlier_start = ?, commits = ?, journal_blocks = ?, last_id = ?, purges_owed = ?",
      earlier_start_, pairing_.store_commits + 1, pairing_.blocks.load(), last_id_, purges_owed_);
  database_.run("COMMIT");
  if (pages_ != nullptr) pages_->commit();
  if (file() >= 0) journal::require_in_place(file(), database_.path());
  ++pairing_.store_commits;
}

Id Store::space(const std::string& name) {
  const std::string_view text = name;
  if (const auto known = database_.integer("SELECT id FROM spaces WHERE name = ?", text)) return *known;
  const Id id = new_id();
  writing().run("INSERT INTO spaces VALUES (?, ?, 0)", id, text);
  spaces_[id] = {};
  return id;
}

void Store::count(Id space, int64_t bytes) {
  AGENTGPU_ASSERT(is_writing_ && spaces_.at(space).bytes + bytes >= 0);
  spaces_.at(space).bytes += bytes;
  work_ += std::abs(bytes);
  has_deleted_data_ |= bytes < 0;
}

void Store::note_rows(int64_t rows) { work_ += rows * kWorkOfRow; }

Id Store::find_key(Id space, std::string_view key) {
  work_ += kWorkOfRow;
  return database_
      .integer("SELECT id FROM keys WHERE space = ? AND hash = ? AND key = ?", space, hash_of(key), key)
      .value_or(0);
}

Id Store::make_key(Id space, std::string_view key) {
  const Id id = new_id();
  writing().run("INSERT INTO keys VALUES (?, ?, ?, ?, 0, NULL)", id, space, hash_of(key), key);
  count(space, kKeyRowBytes + std::ssize(key));
  return id;
}

void Store::forget(Id space, Id key) {
  const auto key_bytes = database_.integer("SELECT length(CAST(key AS BLOB)) FROM keys WHERE id = ?", key);
  writing().run("DELETE FROM keys WHERE id = ?", key);
  count(space, -kKeyRowBytes - key_bytes.value_or(0));
  discard(space, key);
}

void Store::set_expiry(Id key, std::optional<int64_t> expires_ms) {
  writing().run("UPDATE keys SET expires_ms = ? WHERE id = ?", expires_ms, key);
}

int64_t Store::sum(Id key) { return database_.integer("SELECT sum FROM keys WHERE id = ?", key).value_or(0); }
void Store::set_sum(Id key, int64_t sum) { writing().run("UPDATE keys SET sum = ? WHERE id = ?", sum, key); }

bool Store::add(Id space, Id owner, const Payload& payload) {
  if (writing().run("INSERT OR IGNORE INTO payloads VALUES (?, ?, ?, ?, ?)", new_id(), owner, payload.name,
                    payload.pieces, Blob{payload.data}) == 0)
    return false;
  count(space, kPayloadRowBytes + std::ssize(payload.name) + std::ssize(payload.data));
  return true;
}

void Store::put(Id space, Id owner, const Payload& payload) {
  while (!add(space, owner, payload)) remove_payload(space, find(owner, payload.name));
}

Id Store::find(Id owner, std::string_view name) {
  return database_.integer("SELECT id FROM payloads WHERE owner = ? AND name = ?", owner, name).value_or(0);
}

std::vector<Id> Store::list(Id owner) {
  std::vector<Id> ids = ids_in(database_.query("SELECT id FROM payloads WHERE owner = ?", owner));
  std::ranges::sort(ids);
  return ids;
}

bool Store::read(Id payload, const std::function<void(const Payload&)>& take) {
  Rows row = database_.query("SELECT name, data, pieces FROM payloads WHERE id = ?", payload);
  if (!row.next()) return false;
  take({row.bytes(0), row.bytes(1), row.integer(2)});
  return true;
}

void Store::discard(Id space, Id owner) {
  if (!remove_some(space, owner)) return;
  writing().run("INSERT INTO garbage VALUES (?, ?)", owner, space);
  has_garbage_ = true;
}

// Returns whether any may be left.
bool Store::remove_some(Id space, Id owner) {
  const int64_t until = work_ + kRemovedBytesMax;
  const auto ids =
      ids_in(database_.query("SELECT id FROM payloads WHERE owner = ? LIMIT ?", owner, kRemovedRowsMax));
  for (const Id id : ids) {
    if (work_ >= until) return true;
    remove_payload(space, id);
  }
  return std::ssize(ids) == kRemovedRowsMax;
}

void Store::remove_payload(Id space, Id payload) {
  int64_t bytes = 0;
  Id pieces = 0;
  {
    Rows row = database_.query(
        "SELECT length(CAST(name AS BLOB)) + length(data), pieces FROM payloads WHERE id = ?", payload);
    if (!row.next()) throw Damage(database_.path() + ": an index names a payload that is missing");
    bytes = row.integer(0);
    pieces = row.integer(1);
  }
  writing().run("DELETE FROM payloads WHERE id = ?", payload);
  count(space, -kPayloadRowBytes - bytes);
  if (pieces != 0) discard(space, pieces);
}

bool Store::collect_garbage() {
  if (!has_garbage_) return false;
  const auto owner = database_.integer("SELECT min(owner) FROM garbage");
  has_garbage_ = owner.has_value();
  if (!owner) return false;
  const Id space = database_.integer("SELECT space FROM garbage WHERE owner = ?", *owner).value_or(0);
  if (!remove_some(space, *owner)) writing().run("DELETE FROM garbage WHERE owner = ?", *owner);
  return true;
}

void Store::forget_idle(Id space, int64_t before_ms) {
  int64_t& date = idle_before_ms_.try_emplace(space, before_ms).first->second;
  date = std::max(date, before_ms);
}

bool Store::expire(int64_t now_ms) {
  RunTable runs(*this);
  for (const int64_t until = work_ + kRemovedBytesMax; work_ < until;) {
    if (runs.expire(now_ms) || expire_key(now_ms)) continue;
    if (idle_before_ms_.empty()) return false;
    if (const auto [space, before_ms] = *idle_before_ms_.begin(); !runs.forget_idle(space, before_ms))
      idle_before_ms_.erase(space);
  }
  return true;
}

// Returns whether it has found one.
bool Store::expire_key(int64_t now_ms) {
  Id id = 0;
  Id space = 0;
  std::string text;
  if (Rows key = database_.query("SELECT id, space, key FROM keys WHERE expires_ms <= ?", now_ms);
      key.next()) {
    id = key.integer(0);
    space = key.integer(1);
    text = key.bytes(2);
  }
  if (id != 0 && !RunTable(*this).remove_some(space, text)) forget(space, id);
  return id != 0;
}

bool Store::shrink() {
  if (database_.integer("PRAGMA freelist_count") == 0) return false;
  writing().run("PRAGMA incremental_vacuum(256)");
  return database_.integer("PRAGMA freelist_count") != 0;
}

void Store::set_purges_owed(uint64_t count) {
  if (is_durable() && std::exchange(purges_owed_, count) != count) writing();
}

void Store::empty_log() {
  AGENTGPU_ASSERT(!is_held_);
  commit();
  if (pages_ != nullptr) {
    pages_->checkpoint();
  } else {
    database_.run("PRAGMA wal_checkpoint(TRUNCATE)");
  }
  database_.drop_cache();  // Its pages have not been scrubbed.
  has_deleted_data_ = false;
}

void Store::hold() {
  AGENTGPU_ASSERT(pages_ == nullptr);
  empty_log();
  is_held_ = true;
  database_.allow_checkpoints(false);
}

void Store::release() {
  is_held_ = false;
  database_.allow_checkpoints(true);
}

}  // namespace agentgpu::store

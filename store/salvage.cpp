#include "store/salvage.hpp"

#include <fmt/core.h>

#include <filesystem>
#include <fstream>

#include "journal/disk.hpp"
#include "journal/format.hpp"
#include "shm/store_protocol.hpp"
#include "store/damaged_database.hpp"
#include "store/old_runs.hpp"
#include "store/run_index.hpp"
#include "store/schema.hpp"
#include "store/scrubbing.hpp"
#include "store/verify.hpp"

namespace agentgpu::store {
namespace {

namespace fs = std::filesystem;

class Copier {
 public:
  Copier(Database& from, Database& to, std::string path, std::vector<std::string>& damage)
      : from_(from), to_(to), path_(std::move(path)), damage_(damage) {}

  void run() {
    to_.run("BEGIN");
    copy_keys();
    copy_runs();
    copy_spaces();
    if (!copy_payloads()) drop_incomplete_payloads();
    drop_orphans();
    complete_old_runs(to_);
    to_.run("COMMIT");
  }

 private:
  void note(std::string_view loss) { damage_.push_back(fmt::format("{}: {}", path_, loss)); }

  bool copy(std::string_view what, const char* sql, const std::function<void(const Rows&)>& take) {
    const bool is_whole = each_readable_row(from_, sql, take);
    if (!is_whole) note(fmt::format("some {} can't be read", what));
    return is_whole;
  }

  void copy_keys() {
    copy("keys", "SELECT id, space, hash, key, sum, expires_ms FROM keys WHERE rowid >= ?",
         [this](const Rows& row) {
           to_.run("INSERT OR IGNORE INTO keys VALUES (?, ?, ?, ?, ?, ?)", row.integer(0), row.integer(1),
                   row.integer(2), row.bytes(3), row.integer(4), row.integer_or_null(5));
         });
  }

  // Their index is made anew.
  void copy_runs() {
    copy("runs", "SELECT * FROM runs WHERE rowid >= ?", [this](const Rows& found) {
      RunRow row = RunRow::of(found);
      if (to_.integer("SELECT 1 FROM runs WHERE id = ?", row.id)) return;
      if (shm::problem_with_labels(row.labels) != nullptr) row.labels.clear();
      row.write(to_);
      if (row.turn) reindex(to_, row, {}, terms_of(row));
    });
  }

  // Everything hangs on these few rows, so their index serves as a second copy.
  void copy_spaces() {
    const auto take = [this](const Rows& row) {
      to_.run("INSERT OR IGNORE INTO spaces VALUES (?, ?, 0)", row.integer(0), row.bytes(1));
    };
    if (!each_readable_row(from_, "SELECT id, name FROM spaces WHERE rowid >= ?", take))
      each_readable_row(from_, "SELECT id, name FROM spaces WHERE name >= '' AND +rowid >= ?", take);
    const int64_t nameless = to_.run(
        "INSERT OR IGNORE INTO spaces SELECT space, 'lost:' || space, 0 FROM keys "
        "UNION SELECT space, 'lost:' || space, 0 FROM runs");
    if (nameless > 0)
      note(fmt::format("namespaces whose name is lost, so that no client sees their rows: {}", nameless));
  }

  bool copy_payloads() {
    return copy("payloads", "SELECT id, owner, name, pieces, data FROM payloads WHERE rowid >= ?",
                [this](const Rows& row) {
                  to_.run("INSERT OR IGNORE INTO payloads VALUES (?, ?, ?, ?, ?)", row.integer(0),
                          row.integer(1), row.bytes(2), row.integer(3), Blob{row.bytes(4)});
                });
  }

  // A piece is named by its offset, and only the last one can be short. If that is full, the index must say.
  bool has_all_pieces(int64_t owner) {
    Rows kept = to_.query(
        "SELECT count(*), sum(length(data)), max(name + length(data)) FROM payloads WHERE owner = ?", owner);
    if (!kept.next() || kept.integer(0) == 0 || kept.integer(1) != kept.integer(2)) return false;
    if (kept.integer(1) % shm::kPieceBytes != 0) return true;
    std::optional<int64_t> indexed;
    can_read([&] { indexed = from_.integer("SELECT count(*) FROM payloads WHERE owner = ?", owner); });
    return indexed == kept.integer(0);
  }

  void drop_incomplete_payloads() {
    std::vector<int64_t> incomplete;
    for (Rows large = to_.query("SELECT id, pieces FROM payloads WHERE pieces != 0"); large.next();) {
      if (!has_all_pieces(large.integer(1))) incomplete.push_back(large.integer(0));
    }
    for (const int64_t id : incomplete) to_.run("DELETE FROM payloads WHERE id = ?", id);
    if (!incomplete.empty())
      note(fmt::format("large payloads that have lost a part, and are left out: {}", incomplete.size()));
  }

  // Those of keys that are lost or forgotten, and pieces of a write that never finished.
  void drop_orphans() {
    to_.run(
        "DELETE FROM payloads WHERE owner NOT IN (SELECT id FROM keys) AND owner NOT IN "
        "(SELECT pieces FROM payloads WHERE pieces != 0 AND owner IN (SELECT id FROM keys))");
  }

  Database& from_;
  Database& to_;
  std::string path_;
  std::vector<std::string>& damage_;
};

// A store that can't be opened, copied with the first page of a new one. That page holds only the header and
// the schema, and every store has its tables in the same places.
class MendedCopy {
 public:
  MendedCopy(const std::string& damaged, const std::string& new_folder)
      : path_(new_folder + "/" + journal::temporary_name(kFileName)) {
    constexpr size_t kPageCountAt = 28;  // With 0 there, SQLite goes by the file's size.
    std::string page(kPageBytes, '\0');
    std::ifstream(path_in(new_folder)).read(page.data(), std::ssize(page));
    page.replace(kPageCountAt, 4, 4, '\0');
    for (const char* const suffix : kSuffixes) {
      if (fs::exists(damaged + suffix)) fs::copy_file(damaged + suffix, path_ + suffix);
    }
    fs::permissions(path_, fs::perms::owner_read | fs::perms::owner_write);
    if (!std::fstream(path_).write(page.data(), std::ssize(page)).flush())
      throw journal::DiskError("cannot write " + path_);
  }
  MendedCopy(const MendedCopy&) = delete;
  MendedCopy& operator=(const MendedCopy&) = delete;
  ~MendedCopy() {
    std::error_code ignored;
    for (const char* const suffix : kSuffixes) fs::remove(path_ + suffix, ignored);
  }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  static constexpr const char* kSuffixes[] = {"", "-wal"};

  std::string path_;
};

// Throws for a store that may not be read, or has another format: neither is damage.
bool has_first_page(const std::string& path) try {
  if (fs::is_empty(path)) return false;  // SQLite would remove its log.
  Database database = open_damaged(path);
  return has_tables(database) &&
         can_read([&] { (void)database.query("SELECT 1 FROM spaces, keys, payloads, runs, folder"); });
} catch (const Damage&) {
  return false;
}

}  // namespace

Salvage salvage(const std::string& folder, const std::string& new_folder) {
  const std::string path = path_in(folder);
  Database to = create_private(path_in(new_folder));
  prepare_to_write(to);
  if (!fs::exists(path) || (fs::is_empty(path) && !fs::exists(path + "-wal"))) return {Identity{}, {}};

  Salvage found;
  std::optional<MendedCopy> mended;
  if (!has_first_page(path)) {
    found.damage.push_back(path + ": its header is damaged");
    to.run("PRAGMA wal_checkpoint(TRUNCATE)");
    mended.emplace(path, new_folder);
  }
  Database from = open_damaged(mended ? mended->path() : path);
  if (!can_read([&] { found.identity = read_identity(from); }))
    found.damage.push_back(path + ": its identity can't be read");
  Copier(from, to, path, found.damage).run();
  if (found.damage.empty() && !can_read([&] { check_integrity(from); }))
    found.damage.push_back(path + ": it is damaged, but each row that it lists could be read");
  return found;
}

}  // namespace agentgpu::store

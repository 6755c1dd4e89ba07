#include "store/sqlite.hpp"

#include <fmt/core.h>
#include <sqlite3.h>

#include <filesystem>
#include <system_error>

#include "journal/disk.hpp"
#include "store/scrubbing.hpp"

namespace agentgpu::store {
namespace {

constexpr int kLogPagesMax = 1000;

// To SQLite, a null pointer is NULL and not an empty value.
const char* start_of(std::string_view bytes) { return bytes.empty() ? "" : bytes.data(); }

// A read-only connection would create a log that is missing, unless it is told that the file can't change.
std::string reading_uri(const std::string& path) {
  std::string uri = "file:";
  for (const unsigned char byte : path) uri += fmt::format("%{:02x}", byte);
  return uri + (std::filesystem::exists(path + "-wal") ? "?vfs=unix-none" : "?immutable=1");
}

}  // namespace

bool Rows::next() {
  const int result = sqlite3_step(statement_.get());
  if (result != SQLITE_ROW && result != SQLITE_DONE) database_.fail();
  return result == SQLITE_ROW;
}

int Rows::columns() const { return sqlite3_column_count(statement_.get()); }
int64_t Rows::integer(int column) const { return sqlite3_column_int64(statement_.get(), column); }
double Rows::real(int column) const { return sqlite3_column_double(statement_.get(), column); }
bool Rows::is_null(int column) const { return sqlite3_column_type(statement_.get(), column) == SQLITE_NULL; }

std::string_view Rows::bytes(int column) const {
  const auto* const start = static_cast<const char*>(sqlite3_column_blob(statement_.get(), column));
  return {start, static_cast<size_t>(sqlite3_column_bytes(statement_.get(), column))};
}

void Rows::Reset::operator()(sqlite3_stmt* statement) const {
  sqlite3_reset(statement);
  sqlite3_clear_bindings(statement);
}

void Rows::bind_integer(int place, int64_t value) {
  if (sqlite3_bind_int64(statement_.get(), place, value) != SQLITE_OK) database_.fail();
}

void Rows::bind(int place, double value) {
  if (sqlite3_bind_double(statement_.get(), place, value) != SQLITE_OK) database_.fail();
}

void Rows::bind(int place, std::string_view text) {
  if (sqlite3_bind_text64(statement_.get(), place, start_of(text), text.size(), SQLITE_STATIC, SQLITE_UTF8) !=
      SQLITE_OK)
    database_.fail();
}

void Rows::bind(int place, Blob blob) {
  if (sqlite3_bind_blob64(statement_.get(), place, start_of(blob.bytes), blob.bytes.size(), SQLITE_STATIC) !=
      SQLITE_OK)
    database_.fail();
}

Database::Database(std::string path, Use use) : path_(std::move(path)) {
  const bool reads = use == Use::kRead;
  const std::string absolute = path_.empty() ? ":memory:" : std::filesystem::absolute(path_).native();
  const int flags = reads ? SQLITE_OPEN_READONLY | SQLITE_OPEN_URI : SQLITE_OPEN_READWRITE;
  open(reads ? reading_uri(absolute) : absolute, flags, reads ? nullptr : scrubbing_file_system());
}

Database::Database(PageFile& pages)
    : path_(pages.path()), file_system_(std::make_unique<PageFileSystem>(pages)) {
  open("pages", SQLITE_OPEN_READWRITE, file_system_->name());
  run_script("PRAGMA journal_mode = MEMORY");
}

void Database::open(const std::string& name, int flags, const char* file_system) {
  sqlite3* connection = nullptr;
  const int result = sqlite3_open_v2(name.c_str(), &connection, flags | SQLITE_OPEN_NOMUTEX, file_system);
  connection_.reset(connection);
  if (result != SQLITE_OK) fail();
  allow_checkpoints(false);
  // The log's index is then on the heap, and not in a file that is mapped, which a network disk can't share.
  run_script("PRAGMA locking_mode = EXCLUSIVE; PRAGMA temp_store = MEMORY");
}

void Database::run_script(const std::string& sql) {
  if (sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr) != SQLITE_OK) fail();
}

int64_t Database::steps() const {
  int64_t steps = 0;
  for (const auto& [sql, statement] : statements_)
    steps += sqlite3_stmt_status(statement.get(), SQLITE_STMTSTATUS_VM_STEP, 0);
  return steps;
}

void Database::drop_cache() { sqlite3_db_release_memory(connection_.get()); }

void Database::allow_checkpoints(bool is_allowed) {
  sqlite3_wal_autocheckpoint(connection_.get(), is_allowed ? kLogPagesMax : 0);
  sqlite3_db_config(connection_.get(), SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, is_allowed ? 0 : 1, nullptr);
}

void Database::fail() const {
  if (file_system_) file_system_->throw_if_failed();
  const int code = sqlite3_errcode(connection_.get());
  const int system_error = sqlite3_system_errno(connection_.get());
  std::string cause = fmt::format("{}: {}", path_.empty() ? "the payloads in memory" : path_,
                                  sqlite3_errmsg(connection_.get()));
  if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB) throw Damage(cause);
  if (code == SQLITE_IOERR || code == SQLITE_CANTOPEN)
    cause += fmt::format(" ({})", std::generic_category().message(system_error));
  throw journal::DiskError(cause);
}

void Database::Close::operator()(sqlite3* connection) const { sqlite3_close(connection); }
void Database::Close::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

sqlite3_stmt* Database::prepared(const char* sql) {
  auto& kept = statements_[sql];
  if (!kept) {
    sqlite3_stmt* statement = nullptr;
    if (sqlite3_prepare_v3(connection_.get(), sql, -1, SQLITE_PREPARE_PERSISTENT, &statement, nullptr) !=
        SQLITE_OK)
      fail();
    kept.reset(statement);
  }
  return kept.get();
}

int64_t Database::changes() const { return sqlite3_changes(connection_.get()); }

}  // namespace agentgpu::store

// A thin wrapper of SQLite, with ownership and exceptions.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>

#include "store/page_file.hpp"

struct sqlite3;
struct sqlite3_stmt;

namespace agentgpu::store {

// The store's file is not what was written, or not the journal's other half. Any other failure of SQLite is a
// journal::DiskError.
class Damage : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// To be bound as a blob. A string_view is bound as text.
struct Blob {
  std::string_view bytes;
};

class Database;

// A statement that is being run. What was bound must outlive it.
class Rows {
 public:
  Rows(const Database& database, sqlite3_stmt* statement) : database_(database), statement_(statement) {}

  bool next();
  [[nodiscard]] int columns() const;
  [[nodiscard]] int64_t integer(int column) const;
  [[nodiscard]] std::optional<int64_t> integer_or_null(int column) const {
    return is_null(column) ? std::nullopt : std::optional(integer(column));
  }
  [[nodiscard]] double real(int column) const;
  [[nodiscard]] bool is_null(int column) const;
  // Valid until the next row.
  [[nodiscard]] std::string_view bytes(int column) const;

 private:
  friend class Database;
  struct Reset {
    void operator()(sqlite3_stmt* statement) const;
  };

  void bind(int place, std::integral auto value) { bind_integer(place, static_cast<int64_t>(value)); }
  void bind(int place, double value);
  void bind(int place, std::string_view text);
  void bind(int place, Blob blob);
  // What is not bound is NULL.
  template <typename Value>
  void bind(int place, const std::optional<Value>& value) {
    if (value) bind(place, *value);
  }
  void bind_integer(int place, int64_t value);

  const Database& database_;
  std::unique_ptr<sqlite3_stmt, Reset> statement_;
};

// For one thread at a time, and the only connection to its file.
class Database {
 public:
  enum class Use { kRead, kWrite };

  // An empty path is in memory. Reading changes no file, and needs no lock.
  Database(std::string path, Use use);
  // The caller commits the pages.
  explicit Database(PageFile& pages);

  // `sql` is a literal: its statement is prepared once, and found again by its address.
  template <typename... Values>
  [[nodiscard]] Rows query(const char* sql, const Values&... values) {
    Rows rows(*this, prepared(sql));
    [[maybe_unused]] int place = 0;
    (rows.bind(++place, values), ...);
    return rows;
  }

  // Returns how many rows it changed.
  template <typename... Values>
  int64_t run(const char* sql, const Values&... values) {
    for (Rows rows = query(sql, values...); rows.next();) {
    }
    return changes();
  }

  // The first column of the first row, unless that is NULL.
  template <typename... Values>
  std::optional<int64_t> integer(const char* sql, const Values&... values) {
    Rows rows = query(sql, values...);
    return rows.next() ? rows.integer_or_null(0) : std::nullopt;
  }

  void run_script(const std::string& sql);
  // The instructions that SQLite has run for `query` so far, by which tests tell a search from a scan.
  [[nodiscard]] int64_t steps() const;
  void drop_cache();
  // Whether the log is moved into the file when it is long, and when the connection is closed.
  void allow_checkpoints(bool is_allowed);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] bool has_page_file() const { return file_system_ != nullptr; }
  [[noreturn]] void fail() const;

 private:
  struct Close {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };

  void open(const std::string& name, int flags, const char* file_system);
  sqlite3_stmt* prepared(const char* sql);
  [[nodiscard]] int64_t changes() const;

  std::string path_;
  std::unique_ptr<PageFileSystem> file_system_;
  std::unique_ptr<sqlite3, Close> connection_;
  std::unordered_map<const char*, std::unique_ptr<sqlite3_stmt, Close>> statements_;
};

}  // namespace agentgpu::store

// A connection to PostgreSQL, for one thread at a time.
//
// Each statement is a transaction of its own, so a process that is paused holds no lock, and nothing is kept
// in the session, so a pooler may hand each statement to another one.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cluster/database/url.hpp"
#include "journal/disk.hpp"
#include "store/sqlite.hpp"

struct pg_conn;    // NOLINT(readability-identifier-naming)
struct pg_result;  // NOLINT(readability-identifier-naming)

namespace agentgpu::cluster {

// If the statement was a write, it may have been committed all the same.
class DatabaseError : public journal::DiskError {
 public:
  using journal::DiskError::DiskError;
};

using store::Blob;

class Result {
 public:
  explicit Result(pg_result* result = nullptr) : result_(result) {}

  [[nodiscard]] int rows() const;
  [[nodiscard]] bool is_null(int row, int column) const;
  // Of any size, or a boolean. NULL is 0.
  [[nodiscard]] int64_t integer(int row, int column) const;
  [[nodiscard]] std::string_view bytes(int row, int column) const;

 private:
  struct Clear {
    void operator()(pg_result* result) const;
  };
  std::unique_ptr<pg_result, Clear> result_;
};

// After it has thrown a `DatabaseError`, each further call throws that again.
class Connection {
 public:
  struct Patience {
    int64_t silence_ns = 30'000'000'000;
    // Asked several times a second during a wait, which fails once it returns false.
    std::function<bool()> is_wanted = [] { return true; };
  };

  Connection(const Url& url, Patience patience);

  // In `sql`, an @ stands for the schema. Integers are bigint, a string_view is text, and a Blob is bytea.
  template <typename... Values>
  Result run(std::string_view sql, const Values&... values) {
    start(sql, values...);
    finish(-1);
    return std::move(result_);
  }

  template <typename... Values>
  void start(std::string_view sql, const Values&... values) {
    send(sql, {parameter(values)...});
  }
  // Returns whether the statement is committed, after waiting up to `wait_ns`; without end if that is
  // negative.
  bool finish(int64_t wait_ns);

  void set_patience(Patience patience) { patience_ = std::move(patience); }
  [[nodiscard]] const Url& url() const { return url_; }
  [[nodiscard]] int socket() const;

 private:
  struct Parameter {
    unsigned type;
    std::string_view bytes;
    uint64_t big_endian;
  };
  struct Close {
    void operator()(pg_conn* connection) const;
  };

  static Parameter parameter(std::integral auto value) { return integer(static_cast<uint64_t>(value)); }
  static Parameter parameter(std::string_view text);
  static Parameter parameter(Blob blob);
  static Parameter integer(uint64_t value);

  void send(std::string_view sql, const std::vector<Parameter>& parameters);
  bool read_results();
  bool await_socket(int64_t until_ns);
  [[noreturn]] void fail(std::string_view cause);

  Url url_;
  Patience patience_;
  std::unique_ptr<pg_conn, Close> connection_;
  Result result_;
  int64_t heard_ns_ = 0;
  bool is_sending_ = false;
  std::string warning_;
  std::string failure_;
};

}  // namespace agentgpu::cluster

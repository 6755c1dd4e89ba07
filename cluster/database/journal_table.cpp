#include "cluster/database/journal_table.hpp"

#include <fmt/core.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "cluster/database/compression.hpp"

namespace agentgpu::cluster {
namespace {

constexpr int64_t kRowsAtOnce = 8192;
constexpr std::chrono::seconds kRetryPeriod{5};

class TableFile final : public journal::File {
 public:
  TableFile(Connection& connection, int64_t token, int64_t id, int64_t last_write)
      : connection_(connection), token_(token), id_(id), last_write_(last_write) {}

  // It waits for the next commit, which mostly covers it.
  void write(uint64_t offset, std::string_view bytes) override {
    if (offset < pending_offset_ || offset > pending_offset_ + pending_.size()) flush();
    if (pending_.empty()) pending_offset_ = offset;
    pending_.replace(offset - pending_offset_, bytes.size(), bytes);
  }

  void truncate(uint64_t bytes) override {
    flush();
    connection_.run("SELECT @.write_journal($1, $2, $3, $4, NULL)", token_, id_, ++last_write_, bytes);
  }

  void start_commit(uint64_t offset, std::string_view bytes) override {
    if (pending_.empty() || (offset == pending_offset_ && bytes.size() >= pending_.size())) {
      start(offset, bytes);
    } else {
      write(offset, bytes);
      start(pending_offset_, pending_);
    }
  }

  bool finish_commit(int64_t wait_ns) override { return connection_.finish(wait_ns); }

 private:
  void start(uint64_t offset, std::string_view bytes) {
    connection_.start("SELECT @.write_journal($1, $2, $3, $4, $5)", token_, id_, ++last_write_, offset,
                      Blob{compress(bytes, compressed_)});
    pending_ = {};
  }

  void flush() {
    if (pending_.empty()) return;
    start(pending_offset_, pending_);
    connection_.finish(-1);
  }

  Connection& connection_;
  int64_t token_;
  int64_t id_;
  int64_t last_write_;
  uint64_t pending_offset_ = 0;
  std::string pending_;
  std::string compressed_;
};

// A large file takes long to delete. That needs no fence, since nothing can name it again.
class Deleter {
 public:
  explicit Deleter(Url url) : url_(std::move(url)) {}

  void wake() {
    const std::scoped_lock lock(mutex_);
    is_due_ = true;
    changed_.notify_one();
  }

 private:
  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [this] { return std::exchange(is_due_, false); })) {
      lock.unlock();
      const bool is_done = delete_unnamed(stop);
      lock.lock();
      if (!is_done && !changed_.wait_for(lock, stop, kRetryPeriod, [&stop] { return stop.stop_requested(); }))
        is_due_ = true;
    }
  }

  [[nodiscard]] bool delete_unnamed(const std::stop_token& stop) const try {
    Connection connection(url_, {.is_wanted = [&stop] { return !stop.stop_requested(); }});
    connection.run(
        "WITH gone AS (DELETE FROM @.journal_files USING @.commit_lightly() WHERE name IS NULL RETURNING id)"
        " DELETE FROM @.journal_writes WHERE file IN (SELECT id FROM gone)");
    return true;
  } catch (const DatabaseError&) {
    return false;
  }

  Url url_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  bool is_due_ = false;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

class JournalTable final : public journal::Disk {
 public:
  JournalTable(Connection connection, int64_t token) : connection_(std::move(connection)), token_(token) {}

  [[nodiscard]] std::string path() const override { return connection_.url().shown(); }
  [[nodiscard]] std::string_view io_name() const override { return "postgresql"; }

  std::vector<std::string> list() override {
    const Result found = connection_.run("SELECT name FROM @.journal_files");
    std::vector<std::string> names;
    for (int row = 0; row < found.rows(); ++row) {
      if (found.is_null(row, 0)) {
        deleter_.wake();  // The last leader has left it.
      } else {
        names.emplace_back(found.bytes(row, 0));
      }
    }
    return names;
  }

  Contents read(const std::string& name) override {
    const auto [id, last_write] = find(name);
    const auto bytes = std::make_shared<std::string>();
    std::string room;
    for (int64_t next = 1; next <= last_write;) {
      const int64_t count = std::min(kRowsAtOnce, last_write + 1 - next);
      const Result writes = connection_.run(
          "SELECT start, bytes FROM @.journal_writes WHERE file = $1 AND number >= $2 AND number < $3 ORDER "
          "BY number",
          id, next, next + count);
      if (writes.rows() != count)
        throw store::Damage(fmt::format("in {}, rows of {} are missing", path(), name));
      for (int row = 0; row < writes.rows(); ++row) {
        const auto start = static_cast<size_t>(writes.integer(row, 0));
        if (start > bytes->size()) throw store::Damage(fmt::format("in {}, {} has a gap", path(), name));
        if (writes.is_null(row, 1)) {
          bytes->resize(start);
        } else if (const auto written = decompress(writes.bytes(row, 1), room)) {
          bytes->replace(start, written->size(), *written);
        } else {
          throw store::Damage(fmt::format("in {}, row {} of {} is damaged", path(), next + row, name));
        }
      }
      next += count;
    }
    return {*bytes, bytes};
  }

  std::unique_ptr<journal::File> open(const std::string& name) override {
    const auto [id, last_write] = find(name);
    return std::make_unique<TableFile>(connection_, token_, id, last_write);
  }

  // Its empty write number 0 is what the first real one follows.
  std::unique_ptr<journal::File> create(const std::string& name) override {
    unname(name);
    const Result made = connection_.run(
        "WITH made AS (INSERT INTO @.journal_files (name) SELECT $2 FROM @.fence('journal', $1) RETURNING id)"
        " INSERT INTO @.journal_writes SELECT id, 0, 0, '' FROM made RETURNING file",
        token_, name);
    return std::make_unique<TableFile>(connection_, token_, made.integer(0, 0), 0);
  }

  // The old file's name is free before the new one takes it, since the UPDATE waits for that count.
  void rename(const std::string& from, const std::string& to) override {
    const Result renamed = connection_.run(
        "WITH old AS (UPDATE @.journal_files SET name = NULL FROM @.fence('journal', $1) WHERE name = $3 "
        "RETURNING 1)"
        " UPDATE @.journal_files SET name = $3 FROM @.fence('journal', $1), (SELECT count(*) FROM old) AS "
        "freed"
        " WHERE name = $2 AND count >= 0 RETURNING 1",
        token_, from, to);
    if (renamed.rows() != 1) throw DatabaseError(fmt::format("{}: there is no file {}", path(), from));
  }

  void remove(const std::string& name) override {
    unname(name);
    deleter_.wake();
  }

  void sync() override {}  // Each change is committed at once.

 private:
  std::pair<int64_t, int64_t> find(const std::string& name) {
    const Result found = connection_.run(
        "SELECT id, (SELECT max(number) FROM @.journal_writes WHERE file = id) FROM @.journal_files WHERE "
        "name = $1",
        name);
    if (found.rows() != 1) throw DatabaseError(fmt::format("{}: there is no file {}", path(), name));
    return {found.integer(0, 0), found.integer(0, 1)};
  }

  void unname(const std::string& name) {
    connection_.run("UPDATE @.journal_files SET name = NULL FROM @.fence('journal', $1) WHERE name = $2",
                    token_, name);
  }

  Connection connection_;
  int64_t token_;
  Deleter deleter_{connection_.url()};
};

}  // namespace

std::unique_ptr<journal::Disk> open_journal_table(Connection connection, int64_t token) {
  return std::make_unique<JournalTable>(std::move(connection), token);
}

}  // namespace agentgpu::cluster

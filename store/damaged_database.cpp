#include "store/damaged_database.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "journal/file.hpp"

namespace agentgpu::store {
namespace {

// Ids count up from 1, so a higher one is damage.
constexpr int64_t kIdMax = int64_t{1} << 56;
// Ids are sparse, so the search for the end of some damage takes steps that grow with the distance covered.
constexpr int64_t kStepParts = 512;

// The first id after `bad` from which the table can be read again.
std::optional<int64_t> end_of_damage(Database& database, const char* sql, int64_t bad) {
  for (int64_t first = bad; bad < kIdMax;) {
    const int64_t step = 1 + (bad - first) / kStepParts;
    if (!can_read([&] { database.query(sql, bad + step).next(); })) {
      bad += step;
    } else if (step > 1) {
      first = bad;  // That step may have passed some rows.
    } else {
      return bad + 1;
    }
  }
  return std::nullopt;
}

}  // namespace

Database open_damaged(const std::string& path) {
  Database database(path, Database::Use::kRead);
  database.run_script("PRAGMA writable_schema = ON; PRAGMA cell_size_check = ON");
  return database;
}

Database create_private(const std::string& path) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file < 0) journal::fail("create", path, errno);
  ::close(file);
  return {path, Database::Use::kWrite};
}

bool can_read(const std::function<void()>& read) try {
  read();
  return true;
} catch (const Damage&) {
  return false;
} catch (const journal::DiskError&) {
  return false;
}

bool each_readable_row(Database& database, const char* sql, const std::function<void(const Rows&)>& take) {
  bool is_whole = true;
  for (std::optional<int64_t> from = 1; from; from = end_of_damage(database, sql, *from)) {
    std::optional<Rows> rows;
    if (!can_read([&] { rows.emplace(database.query(sql, *from)); })) return false;  // The table is gone.
    // A failure of `take` is not the source's.
    for (bool has_row = false; can_read([&] { has_row = rows->next(); });) {
      if (!has_row) return is_whole;
      const int64_t id = rows->integer(0);
      if (id < 1 || id > kIdMax) {
        is_whole = false;
        continue;
      }
      take(*rows);
      from = std::max(*from, id + 1);
    }
    is_whole = false;
  }
  return false;
}

}  // namespace agentgpu::store

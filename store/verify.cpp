#include "store/verify.hpp"

#include <fmt/core.h>

#include <filesystem>

#include "store/identity.hpp"
#include "store/run_index.hpp"
#include "store/schema.hpp"

namespace agentgpu::store {
namespace {

void check_sums(Database& database) {
  std::map<int64_t, int64_t> counted = count_bytes(database);
  for (Rows spaces = database.query("SELECT id, name, bytes FROM spaces"); spaces.next();) {
    if (const int64_t bytes = counted[spaces.integer(0)]; bytes != spaces.integer(2)) {
      throw Damage(fmt::format("{}: the namespace {} should have {} bytes, but its rows have {}",
                               database.path(), spaces.bytes(1), spaces.integer(2), bytes));
    }
  }
  if (database.integer("SELECT last_id FROM folder") < highest_id(database))
    throw Damage(database.path() + ": a row has an id that would be given out again");
}

}  // namespace

Counts verify(const std::string& folder, const journal::StorePosition& journal) {
  // SQLite would remove a log that it finds beside an empty file.
  const bool has_file =
      std::filesystem::exists(path_in(folder)) && !std::filesystem::is_empty(path_in(folder));
  Database database(has_file ? path_in(folder) : "", has_file ? Database::Use::kRead : Database::Use::kWrite);
  check_pair(folder, journal, read_identity(database));
  if (!has_tables(database)) return {};
  check_integrity(database);
  check_sums(database);
  if (database.integer("PRAGMA user_version") == kFormatVersion) check_run_index(database);
  const auto count = [&database](const char* sql) { return static_cast<uint64_t>(*database.integer(sql)); };
  return {.keys = count("SELECT count(*) FROM keys"),
          .payloads = count("SELECT count(*) FROM payloads WHERE owner IN (SELECT id FROM keys)"),
          .runs = count("SELECT count(*) FROM runs")};
}

void check_integrity(Database& database) {
  Rows verdict = database.query("PRAGMA integrity_check(1)");
  if (!verdict.next() || verdict.bytes(0) == "ok") return;
  const std::string_view lines = verdict.bytes(0);  // A heading may come first.
  throw Damage(fmt::format("{}: {}", database.path(), lines.substr(lines.rfind('\n') + 1)));
}

std::map<int64_t, int64_t> count_bytes(Database& database) {
  constexpr const char* kBytesOfEachRow = R"sql(
    WITH heads (owner, space) AS (
      SELECT id, space FROM keys UNION ALL SELECT owner, space FROM garbage
      UNION ALL SELECT pieces, space FROM writers WHERE pieces != 0),
    owners (owner, space) AS (
      SELECT * FROM heads
      UNION ALL SELECT pieces, space FROM heads CROSS JOIN payloads USING (owner) WHERE pieces != 0)
    SELECT space, ? + length(CAST(name AS BLOB)) + length(data) FROM owners CROSS JOIN payloads USING (owner)
    UNION ALL SELECT space, ? + length(CAST(key AS BLOB)) FROM keys
  )sql";
  std::map<int64_t, int64_t> bytes;
  for (Rows rows = database.query(kBytesOfEachRow, kPayloadRowBytes, kKeyRowBytes); rows.next();)
    bytes[rows.integer(0)] += rows.integer(1);
  for (Rows rows = database.query("SELECT * FROM runs"); rows.next();) {
    const RunRow row = RunRow::of(rows);
    bytes[row.space] += row.bytes();
  }
  return bytes;
}

int64_t highest_id(Database& database) {
  constexpr const char* kHighest = R"sql(
    SELECT max(id) FROM (
      SELECT max(id) AS id FROM spaces UNION ALL SELECT max(id) FROM keys UNION ALL SELECT max(id) FROM runs
      UNION ALL SELECT max(id) FROM payloads UNION ALL SELECT max(owner) FROM payloads)
  )sql";
  return database.integer(kHighest).value_or(0);
}

}  // namespace agentgpu::store

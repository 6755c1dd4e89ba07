#include "store/schema.hpp"

#include <fmt/core.h>

#include "store/old_runs.hpp"
#include "store/scrubbing.hpp"

namespace agentgpu::store {
namespace {

constexpr int64_t kApplicationId = 0x6167'7075;  // "agpu"

// Keys are found by their hash, so that no index holds their text. Keys, payloads and the owners of pieces
// take their ids from one counter, which keeps the rows of runs under way on the same few pages.
// A column without a type would keep a join with an id from using its index.
constexpr std::string_view kTables = R"sql(
  CREATE TABLE folder (identity INT, start INT, earlier_start INT, commits INT, journal_blocks INT,
                       last_id INT, purges_owed INT);
  INSERT INTO folder VALUES (0, 0, 0, 0, 0, 0, 0);
  CREATE TABLE spaces (id INTEGER PRIMARY KEY, name TEXT UNIQUE, bytes INT);
  CREATE TABLE writers (id INT, space INT, client INT, next INT, findings BLOB, pieces INT, piece_bytes INT,
                        PRIMARY KEY (id, space, client)) WITHOUT ROWID;

  CREATE TABLE keys (id INTEGER PRIMARY KEY, space INT, hash INT, key TEXT, sum INT, expires_ms INT);
  CREATE INDEX keys_by_hash ON keys (space, hash);
  CREATE INDEX keys_by_expiry ON keys (expires_ms) WHERE expires_ms IS NOT NULL;

  CREATE TABLE payloads (id INTEGER PRIMARY KEY, owner INT, name TEXT, pieces INT, data BLOB);
  CREATE UNIQUE INDEX payloads_by_name ON payloads (owner, name);
  CREATE TABLE garbage (owner INTEGER PRIMARY KEY, space INT);

  CREATE TABLE runs (id INTEGER PRIMARY KEY, space INT, key TEXT, agent TEXT, began_ms INT, ended_ms INT,
                     ending TEXT, steps INT, tool_calls INT, input_tokens INT, output_tokens INT, cost REAL,
                     expires_ms INT);
)sql";

// New stores get their runs' further columns in the same way as those of format 2. Salvage counts on each
// table's being in the same place in all of them.
constexpr int64_t kOldestVersion = 2;
constexpr std::string_view kUpgrade = R"sql(
  DROP INDEX IF EXISTS runs_by_expiry; DROP INDEX IF EXISTS runs_by_ending;
  DROP INDEX IF EXISTS runs_by_agent; DROP INDEX IF EXISTS runs_by_time;
  ALTER TABLE runs ADD turn INT; ALTER TABLE runs ADD flags INT; ALTER TABLE runs ADD reason TEXT;
  ALTER TABLE runs ADD labels BLOB; ALTER TABLE runs ADD idle_ms INT;
  CREATE INDEX runs_by_expiry ON runs (expires_ms) WHERE expires_ms IS NOT NULL;
  CREATE INDEX runs_by_idleness ON runs (space, idle_ms) WHERE idle_ms IS NOT NULL;
  CREATE TABLE run_index (space INT, term INT, began_ms INT, run INT,
                          PRIMARY KEY (space, term, began_ms, run)) WITHOUT ROWID;
  CREATE INDEX runs_of_forgotten_keys ON runs (space) WHERE expires_ms IS NOT NULL;
)sql";

}  // namespace

bool has_tables(Database& database) {
  if (!database.integer("SELECT 1 FROM sqlite_master")) return false;
  if (database.integer("PRAGMA application_id") != kApplicationId)
    throw std::runtime_error(fmt::format("{} is another program's database", database.path()));
  if (const auto version = database.integer("PRAGMA user_version");
      version < kOldestVersion || version > kFormatVersion) {
    throw std::runtime_error(
        fmt::format("{} has store format version {}; this agentgpu reads up to version {}", database.path(),
                    version.value_or(0), kFormatVersion));
  }
  return true;
}

void prepare_to_write(Database& database) {
  const bool is_new = !has_tables(database);
  if (is_new)
    database.run_script(fmt::format("PRAGMA page_size = {}; PRAGMA auto_vacuum = INCREMENTAL", kPageBytes));
  if (!database.has_page_file()) database.run_script("PRAGMA journal_mode = WAL");
  database.run_script(
      fmt::format("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
                  "PRAGMA cache_size = -16384; PRAGMA max_page_count = {}",
                  kPagesMax));
  database.allow_checkpoints(true);
  if (database.integer("PRAGMA user_version") == kFormatVersion) return;
  database.run_script(fmt::format("BEGIN; PRAGMA application_id = {}; PRAGMA user_version = {}; {} {}",
                                  kApplicationId, kFormatVersion, is_new ? kTables : "", kUpgrade));
  if (!is_new) complete_old_runs(database);
  database.run("COMMIT");
}

}  // namespace agentgpu::store

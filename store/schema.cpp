#include "store/schema.hpp"

#include <fmt/core.h>

#include "store/scrubbing.hpp"

namespace agentgpu::store {
namespace {

constexpr int64_t kApplicationId = 0x6167'7075;  // "agpu"

// Keys are found by their hash, so that no index holds their text. Keys, payloads and the owners of pieces
// take their ids from one counter, which keeps the rows of runs under way on the same few pages.
constexpr std::string_view kTables = R"sql(
  CREATE TABLE folder (identity, start, earlier_start, commits, journal_blocks, last_id, purges_owed);
  INSERT INTO folder VALUES (0, 0, 0, 0, 0, 0, 0);
  CREATE TABLE spaces (id INTEGER PRIMARY KEY, name UNIQUE, bytes);
  CREATE TABLE writers (id, space, client, next, findings, pieces, piece_bytes,
                        PRIMARY KEY (id, space, client)) WITHOUT ROWID;

  CREATE TABLE keys (id INTEGER PRIMARY KEY, space, hash, key, sum, expires_ms);
  CREATE INDEX keys_by_hash ON keys (space, hash);
  CREATE INDEX keys_by_expiry ON keys (expires_ms) WHERE expires_ms IS NOT NULL;

  CREATE TABLE payloads (id INTEGER PRIMARY KEY, owner, name, pieces, data);
  CREATE UNIQUE INDEX payloads_by_name ON payloads (owner, name);
  CREATE TABLE garbage (owner INTEGER PRIMARY KEY, space);

  CREATE TABLE runs (id INTEGER PRIMARY KEY, space, key, agent, began_ms, ended_ms, ending,
                     steps, tool_calls, input_tokens, output_tokens, cost, expires_ms);
  CREATE INDEX runs_by_time ON runs (space, began_ms);
  CREATE INDEX runs_by_agent ON runs (space, agent, began_ms);
  CREATE INDEX runs_by_ending ON runs (space, ending, began_ms);
  CREATE INDEX runs_by_expiry ON runs (expires_ms) WHERE expires_ms IS NOT NULL;
)sql";

}  // namespace

bool has_tables(Database& database) {
  if (!database.integer("SELECT 1 FROM sqlite_master")) return false;
  if (database.integer("PRAGMA application_id") != kApplicationId)
    throw std::runtime_error(fmt::format("{} is another program's database", database.path()));
  if (const auto version = database.integer("PRAGMA user_version"); version != kFormatVersion) {
    throw std::runtime_error(fmt::format("{} has store format version {}; this agentgpu reads version {}",
                                         database.path(), version.value_or(0), kFormatVersion));
  }
  return true;
}

void prepare_to_write(Database& database) {
  const bool is_new = !has_tables(database);
  if (is_new)
    database.run_script(fmt::format("PRAGMA page_size = {}; PRAGMA auto_vacuum = INCREMENTAL", kPageBytes));
  database.run_script(
      fmt::format("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
                  "PRAGMA cache_size = -16384; PRAGMA max_page_count = {}",
                  kPagesMax));
  database.allow_checkpoints(true);
  if (is_new) {
    database.run_script(fmt::format("BEGIN; PRAGMA application_id = {}; PRAGMA user_version = {}; {} COMMIT",
                                    kApplicationId, kFormatVersion, kTables));
  }
}

}  // namespace agentgpu::store

#include "store/old_payloads.hpp"

#include <fmt/core.h>

#include <filesystem>

#include "store/damaged_database.hpp"
#include "store/verify.hpp"

namespace agentgpu::store {
namespace {

constexpr int64_t kOldVersion = 1;

}  // namespace

bool has_old_payloads(const std::string& folder) {
  const std::string path = old_path_in(folder);
  return std::filesystem::exists(path) && !std::filesystem::is_empty(path) &&
         open_damaged(path).integer("PRAGMA user_version") == kOldVersion;
}

uint64_t verify_old_payloads(const std::string& folder) {
  Database database(old_path_in(folder), Database::Use::kRead);
  check_integrity(database);
  return *database.integer("SELECT count(*) FROM payloads");
}

bool copy_old_payloads(const std::string& folder, const std::string& new_folder) {
  Database from = open_damaged(old_path_in(folder));
  Database to = create_private(old_path_in(new_folder));
  to.run_script(
      fmt::format("BEGIN; PRAGMA application_id = {}; PRAGMA user_version = {};"
                  "CREATE TABLE payloads (key, name, data, PRIMARY KEY (key, name))",
                  from.integer("PRAGMA application_id").value_or(0), kOldVersion));
  const bool is_whole = each_readable_row(
      from, "SELECT rowid, key, name, data FROM payloads WHERE rowid >= ?", [&to](const Rows& row) {
        to.run("INSERT OR IGNORE INTO payloads VALUES (?, ?, ?)", row.bytes(1), row.bytes(2),
               Blob{row.bytes(3)});
      });
  to.run_script("COMMIT");
  return is_whole;
}

}  // namespace agentgpu::store

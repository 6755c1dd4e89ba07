#include "store/identity.hpp"

#include <fmt/core.h>

#include <filesystem>

#include "store/schema.hpp"

namespace agentgpu::store {
namespace {

const char* mismatch(const journal::StorePosition& journal, const Identity& identity) {
  const journal::StorePosition& store = identity.mark;
  if (store.folder == 0) return journal.folder == 0 ? nullptr : "the payload store is missing or empty";
  const bool share_start = journal.start == store.start || journal.start == identity.earlier_start;
  if (journal.blocks == 0 && (!share_start || store.blocks > 0)) return "the journal is missing";
  if (journal.folder != 0 && journal.folder != store.folder)
    return "the journal and the payload store are from different folders";
  if (store.store_commits < journal.store_commits) return "the payload store is older than the journal";
  if (journal.blocks < store.blocks)
    return "the journal is older than the payload store, or has lost its end";
  return share_start ? nullptr : "the journal and the payload store are from different moments";
}

}  // namespace

Identity read_identity(Database& database) {
  if (!has_tables(database)) return {};
  Rows row = database.query("SELECT identity, start, commits, journal_blocks, earlier_start FROM folder");
  if (!row.next()) throw Damage(database.path() + " has lost its identity");
  const auto at = [&row](int column) { return static_cast<uint64_t>(row.integer(column)); };
  return {{at(0), at(1), at(2), at(3)}, at(4)};
}

Identity read_identity(const std::string& folder) {
  if (!std::filesystem::exists(path_in(folder))) return {};
  Database database(path_in(folder), Database::Use::kRead);
  return read_identity(database);
}

void check_pair(const std::string& folder, const journal::StorePosition& journal, const Identity& store) {
  if (const char* const cause = mismatch(journal, store))
    throw Damage(fmt::format("in {}, {}", folder, cause));
}

}  // namespace agentgpu::store

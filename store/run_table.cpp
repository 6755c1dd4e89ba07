#include "store/run_table.hpp"

#include <algorithm>
#include <vector>

#include "store/run_index.hpp"

namespace agentgpu::store {
namespace {

// With all the labels that they may have, so many are about a frame's share of work.
constexpr size_t kRemovedRunsMax = 12;

}  // namespace

void RunTable::begin(RunRow row) {
  const std::optional<RunRow> last = last_of(row.space, row.key);
  if (last && last->turn == row.turn) {
    if (last->ending.empty() && last->agent == row.agent && last->labels == row.labels) return;
    row.id = last->id;
    row.began_ms = last->began_ms;
    row.usage = last->usage;
    row.flags = last->flags;
    return replace(&*last, &row);
  }
  if (last) store_.writing().run("UPDATE runs SET idle_ms = NULL WHERE id = ?", last->id);
  row.id = store_.new_id();
  // A key's rows stay in order, even if the date goes back.
  if (const auto newest = seek(store_.reading(), row.space, key_term(row.key), kLastPosition))
    row.began_ms = std::max(row.began_ms, newest->began_ms);
  replace(nullptr, &row);
}

void RunTable::end(Id space, std::string_view key, std::string_view ending, const shm::RunEnd& end,
                   std::string_view reason, int64_t at_ms) {
  const std::optional<RunRow> last = last_of(space, key);
  if (!last || last->turn != end.turn) return;
  RunRow row = *last;
  row.ending = ending;
  row.reason = reason;
  row.usage = end.usage;
  row.flags = end.flags & (shm::run_flag::kEstimated | shm::run_flag::kNested);
  row.ended_ms = row.idle_ms = at_ms;
  replace(&*last, &row);
}

void RunTable::touch(Id space, std::string_view key, int64_t now_ms) {
  if (const auto last = last_of(space, key); last && last->idle_ms)
    store_.writing().run("UPDATE runs SET idle_ms = ? WHERE id = ?", now_ms, last->id);
}

void RunTable::keep_until(Id space, std::string_view key, int64_t expires_ms) {
  if (const auto last = last_of(space, key))
    store_.writing().run("UPDATE runs SET expires_ms = ? WHERE id = ?", expires_ms, last->id);
}

bool RunTable::remove_some(Id space, std::string_view key, Position last) {
  std::vector<RunRow> found;
  store_.note_rows(1);
  for (Rows rows = store_.reading().query(
           "SELECT runs.* FROM run_index AS entry CROSS JOIN runs ON id = run"
           " WHERE entry.space = ? AND term = ? AND (entry.began_ms, run) <= (?, ?) AND key = ?"
           " ORDER BY entry.began_ms, run",
           space, key_term(key), last.began_ms, last.id, key);
       found.size() <= kRemovedRunsMax && rows.next();)
    found.push_back(RunRow::of(rows));
  const bool has_more = found.size() > kRemovedRunsMax;
  if (has_more) found.pop_back();
  for (const RunRow& row : found) replace(&row, nullptr);
  if (found.empty() && last != kLastPosition)
    throw Damage(store_.reading().path() + ": a run is missing from the index of runs");
  return has_more;
}

bool RunTable::expire(int64_t now_ms) {
  return remove_through(store_.reading().integer("SELECT id FROM runs WHERE expires_ms <= ?", now_ms));
}

bool RunTable::evict(Id space) {
  return remove_through(store_.reading().integer(
      "SELECT id FROM runs WHERE space = ? AND expires_ms IS NOT NULL ORDER BY id", space));
}

bool RunTable::forget_idle(Id space, int64_t before_ms) {
  const auto id =
      store_.reading().integer("SELECT id FROM runs WHERE space = ? AND idle_ms < ?", space, before_ms);
  if (!id) return false;
  const RunRow last = RunRow::read(store_.reading(), *id);
  // If the row has outlived its key, that key may be another run's by now.
  if (!remove_some(space, last.key, last.position()) && !last.expires_ms) {
    if (const Id key = store_.find_key(space, last.key)) store_.forget(space, key);
  }
  return true;
}

bool RunTable::remove_through(std::optional<Id> id) {
  if (!id) return false;
  const RunRow last = RunRow::read(store_.reading(), *id);
  remove_some(last.space, last.key, last.position());
  return true;
}

std::optional<RunRow> RunTable::last_of(Id space, std::string_view key) {
  store_.note_rows(1);
  Rows rows = store_.reading().query(
      "SELECT runs.* FROM run_index AS entry CROSS JOIN runs ON id = run"
      " WHERE entry.space = ? AND term = ? AND key = ? ORDER BY entry.began_ms DESC, run DESC",
      space, key_term(key), key);
  if (!rows.next()) return std::nullopt;
  RunRow row = RunRow::of(rows);
  return row.expires_ms ? std::nullopt : std::optional(std::move(row));
}

void RunTable::replace(const RunRow* before, const RunRow* after) {
  const auto terms = [](const RunRow* row) { return row != nullptr ? terms_of(*row) : std::vector<Term>(); };
  const auto bytes = [](const RunRow* row) { return row != nullptr ? row->bytes() : 0; };
  const RunRow& row = after != nullptr ? *after : *before;
  Database& database = store_.writing();
  if (after != nullptr) {
    row.write(database);
  } else {
    database.run("DELETE FROM runs WHERE id = ?", row.id);
  }
  store_.note_rows(reindex(database, row, terms(before), terms(after)));
  store_.count(row.space, bytes(after) - bytes(before));
}

}  // namespace agentgpu::store

#include "store/run_row.hpp"

#include <algorithm>

#include "store/schema.hpp"

namespace agentgpu::store {

RunRow RunRow::of(const Rows& row) {
  const auto text = [&row](int column) {
    std::string_view bytes = row.bytes(column);
    return std::string(shm::take_text(bytes));
  };
  RunRow run{.id = row.integer(0),
             .space = row.integer(1),
             .key = std::string(row.bytes(2)),
             .agent = text(3),
             .began_ms = row.integer(4),
             .ended_ms = row.integer_or_null(5),
             .ending = text(6),
             .usage = {row.integer(7), row.integer(8), row.integer(9), row.integer(10), row.real(11)},
             .expires_ms = row.integer_or_null(12)};
  if (row.columns() < 18) return run;  // Format 2.
  run.turn = row.integer_or_null(13);
  run.flags = static_cast<uint64_t>(row.integer(14));
  run.reason = text(15);
  run.labels = row.bytes(16);
  run.idle_ms = row.integer_or_null(17);
  return run;
}

RunRow RunRow::read(Database& database, int64_t id) {
  Rows row = database.query("SELECT * FROM runs WHERE id = ?", id);
  if (!row.next()) throw Damage(database.path() + ": an index names a run that is missing");
  return of(row);
}

void RunRow::write(Database& database) const {
  const auto ending_or_null = ending.empty() ? std::nullopt : std::optional<std::string_view>(ending);
  database.run("REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", id, space,
               key, agent, began_ms, ended_ms, ending_or_null, usage.steps, usage.tool_calls,
               usage.input_tokens, usage.output_tokens, usage.cost, expires_ms, turn, flags, reason,
               Blob{labels}, idle_ms);
}

int64_t RunRow::bytes() const {
  const int64_t label_count = std::ranges::count(labels, '\0') / 2;
  return kRunRowBytes + std::ssize(reason) + std::ssize(labels) + label_count * kLabelRowBytes;
}

}  // namespace agentgpu::store

#include "store/old_runs.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <vector>

#include "store/run_index.hpp"
#include "store/verify.hpp"

namespace agentgpu::store {
namespace {

constexpr double kCostUnits = 1e9;

// A payload in JSON. One that is missing or damaged has no fields.
class OldRecord {
 public:
  OldRecord(Database& database, int64_t key, std::string_view name) : database_(database) {
    if (Rows head =
            database.query("SELECT data, pieces FROM payloads WHERE owner = ? AND name = ?", key, name);
        head.next()) {
      json_ = head.bytes(0);
      for (Rows piece =
               database.query("SELECT data FROM payloads WHERE owner = ? ORDER BY id", head.integer(1));
           piece.next();)
        json_ += piece.bytes(0);
    }
    exists_ = database.integer("SELECT json_valid(?)", json_) == 1;
    if (!exists_) json_ = "{}";
  }

  [[nodiscard]] bool exists() const { return exists_; }
  [[nodiscard]] int64_t number(std::string_view path) const {
    return std::max<int64_t>(database_.integer("SELECT json_extract(?, ?)", json_, path).value_or(0), 0);
  }
  [[nodiscard]] std::string text(std::string_view path, size_t bytes_max) const {
    Rows value = database_.query("SELECT json_extract(?, ?)", json_, path);
    std::string_view bytes = value.next() ? value.bytes(0) : "";
    return std::string(shm::take_text(bytes).substr(0, bytes_max));
  }
  [[nodiscard]] std::string labels() const {
    std::string texts;
    for (Rows label = database_.query("SELECT key, value FROM json_each(?, '$.labels')", json_);
         label.next();) {
      for (std::string_view bytes : {label.bytes(0), label.bytes(1)})
        texts.append(shm::take_text(bytes)).push_back('\0');
    }
    return shm::problem_with_labels(texts) == nullptr ? texts : "";
  }

 private:
  Database& database_;
  std::string json_;
  bool exists_ = false;
};

RunRow with_records(RunRow row, int64_t turn, const OldRecord& begun, const OldRecord& end) {
  row.turn = turn;
  row.labels = begun.labels();
  row.reason = end.text("$.reason", limits::kReasonBytes);
  row.flags = end.number("$.spent[3]") != 0 ? shm::run_flag::kEstimated : 0;
  return row;
}

// The end of a turn has the chat's totals so far, with input and output as one number.
class TurnUsage {
 public:
  shm::RunUsage until(const OldRecord& end, Database& database, int64_t key) {
    const auto since_last = [&end](int64_t& total, std::string_view path) {
      const int64_t before = std::exchange(total, std::max(total, end.number(path)));
      return total - before;
    };
    shm::RunUsage usage{};
    usage.steps = since_last(steps_, "$.steps");
    usage.tool_calls = since_last(tool_calls_, "$.tool_calls");
    usage.cost = static_cast<double>(since_last(cost_, "$.cost")) / kCostUnits;
    usage.input_tokens = since_last(tokens_, "$.tokens");
    for (int64_t step = steps_ - usage.steps; step < steps_; ++step) {
      const OldRecord reply(database, key, fmt::format("reply {}", step + 1));
      if (!reply.exists()) break;
      const int64_t output = std::min(reply.number("$.use[1]"), usage.input_tokens);
      usage.output_tokens += output;
      usage.input_tokens -= output;
    }
    return usage;
  }

 private:
  int64_t steps_ = 0;
  int64_t tool_calls_ = 0;
  int64_t tokens_ = 0;
  int64_t cost_ = 0;
};

// Their dates were not stored, so all have the chat's.
std::vector<RunRow> turns_of(Database& database, const RunRow& chat, const OldRecord& start) {
  std::vector<RunRow> turns;
  TurnUsage usage;
  for (int64_t turn = start.number("$.format") == 0 ? 0 : 1;; ++turn) {
    const OldRecord begun(database, chat.id, turn == 0 ? "start" : fmt::format("turn {}", turn));
    if (!begun.exists()) return turns;
    const OldRecord end(database, chat.id, fmt::format("end {}", turn));
    const std::string agent = begun.text("$.agent", limits::kKeyBytes);
    if (agent.empty() || end.number("$.void") != 0) continue;
    if (turn == 0 && !end.exists()) return turns;  // A chat of format 1 that has had no turn since.
    RunRow& row = turns.emplace_back(with_records(chat, turn, begun, end));
    row.agent = agent;
    row.ending = end.text("$.ending", limits::kKeyBytes);
    row.ended_ms = end.exists() ? std::optional(chat.ended_ms.value_or(chat.began_ms)) : std::nullopt;
    row.usage = usage.until(end, database, chat.id);
  }
}

}  // namespace

void complete_old_runs(Database& database) {
  int64_t last_id =
      std::max(highest_id(database), database.integer("SELECT last_id FROM folder").value_or(0));
  for (int64_t id = 0;
       (id = database.integer("SELECT id FROM runs WHERE id > ? AND turn IS NULL", id).value_or(0)) != 0;) {
    const RunRow old = RunRow::read(database, id);  // It has the id of its key.
    const OldRecord start(database, id, "start");
    std::vector<RunRow> rows =
        start.number("$.chat") != 0 ? turns_of(database, old, start) : std::vector<RunRow>();
    if (rows.empty()) rows.push_back(with_records(old, 0, start, OldRecord(database, id, "end")));
    rows.back().idle_ms = rows.back().ended_ms;
    for (RunRow& row : rows) {
      if (&row != rows.data()) row.id = ++last_id;
      row.write(database);
      reindex(database, row, {}, terms_of(row));
    }
  }
  for (const auto& [space, bytes] : count_bytes(database))
    database.run("UPDATE spaces SET bytes = ? WHERE id = ?", bytes, space);
  database.run("UPDATE folder SET last_id = ?", last_id);
}

}  // namespace agentgpu::store

// One row of the table `runs`, which is a run or one turn of a chat.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shm/run_records.hpp"
#include "store/sqlite.hpp"

namespace agentgpu::store {

// Rows are listed in this order, backwards.
struct Position {
  int64_t began_ms;
  int64_t id;

  bool operator==(const Position&) const = default;
};
inline constexpr Position kLastPosition{INT64_MAX, INT64_MAX};

struct RunRow {
  int64_t id = 0;
  int64_t space = 0;
  std::string key = {};
  std::string agent = {};
  int64_t began_ms = 0;
  std::optional<int64_t> ended_ms = {};
  std::string ending = {};  // Empty while it is under way.
  shm::RunUsage usage = {};
  // On the last row of a key that has been forgotten: when its rows go too.
  std::optional<int64_t> expires_ms = {};
  std::optional<int64_t> turn = {};  // Rows of format 2 have none.
  uint64_t flags = 0;
  std::string reason = {};
  std::string labels = {};  // As in shm/run_records.hpp.
  // On a key's last row, once that has ended: since when the key has not been used.
  std::optional<int64_t> idle_ms = {};

  // From `SELECT * FROM runs`.
  static RunRow of(const Rows& row);
  // Throws `Damage` if it is missing.
  static RunRow read(Database& database, int64_t id);
  void write(Database& database) const;

  [[nodiscard]] Position position() const { return {began_ms, id}; }
  // What it counts against its namespace's quota.
  [[nodiscard]] int64_t bytes() const;
};

}  // namespace agentgpu::store

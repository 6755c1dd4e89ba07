#include "cluster/database/history.hpp"

#include <algorithm>

namespace agentgpu::cluster {
namespace {

constexpr int64_t kTermsKept = 1000;

}  // namespace

std::vector<TermStart> record_term(Connection& connection, int64_t token, const Position& start) {
  connection.run(
      "WITH old AS (DELETE FROM @.terms WHERE number IN (SELECT number FROM @.terms ORDER BY number DESC "
      "OFFSET $4))"
      " INSERT INTO @.terms SELECT term, token, $2, $3 FROM @.lease, @.fence('journal', $1) WHERE token = $1",
      token, start.blocks, start.store_commits, kTermsKept - 1);
  const Result found =
      connection.run("SELECT number, token, blocks, store_commits FROM @.terms ORDER BY number");
  std::vector<TermStart> history;
  for (int row = 0; row < found.rows(); ++row) {
    const auto count_at = [&](int column) { return static_cast<uint64_t>(found.integer(row, column)); };
    history.push_back({found.integer(row, 0), found.integer(row, 1), {count_at(2), count_at(3)}});
  }
  if (history.empty() || history.back().token != token)
    throw DatabaseError(connection.url().shown() + ": another machine has taken the lease");
  return history;
}

bool is_lost(const Seen& seen, std::span<const TermStart> history) {
  if (seen.token == 0) return false;
  auto term = std::ranges::find(history, seen.token, &TermStart::token);
  if (term == history.end()) return std::ssize(history) < kTermsKept || seen.number >= history.front().number;
  if (++term == history.end()) return false;
  return seen.position.blocks > term->position.blocks ||
         seen.position.store_commits > term->position.store_commits;
}

}  // namespace agentgpu::cluster

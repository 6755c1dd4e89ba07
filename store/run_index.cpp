#include "store/run_index.hpp"

#include <xxhash.h>

#include <algorithm>

namespace agentgpu::store {
namespace {

// These are stored, as the seeds of the hashes.
enum : Term { kAnyTerm = 1, kUnderWayTerm, kKeySeed, kAgentSeed, kLabelSeed };

Term joined(Term term, std::string_view text) { return XXH3_64bits_withSeed(text.data(), text.size(), term); }

}  // namespace

Term key_term(std::string_view key) { return joined(kKeySeed, key); }
Term under_way_term() { return kUnderWayTerm; }

std::vector<Term> terms_for(std::string_view agent, std::string_view ending, std::string_view labels) {
  std::vector<Term> terms;
  for (const auto& [name, value] : shm::labels_in(labels))
    terms.push_back(joined(joined(kLabelSeed, name), value));
  if (!agent.empty()) terms.push_back(joined(kAgentSeed, agent));
  if (terms.empty()) terms.push_back(kAnyTerm);
  if (!ending.empty()) {
    for (Term& term : terms) term = joined(term, ending);
  }
  return terms;
}

std::vector<Term> terms_of(const RunRow& row) {
  std::vector<Term> terms = terms_for(row.agent, {}, row.labels);
  terms.push_back(kAnyTerm);
  if (row.ending.empty()) {
    terms.push_back(kUnderWayTerm);
  } else {
    for (size_t i = terms.size(); i-- > 0;) terms.push_back(joined(terms[i], row.ending));
  }
  terms.push_back(key_term(row.key));
  std::ranges::sort(terms);
  terms.erase(std::ranges::unique(terms).begin(), terms.end());
  return terms;
}

int64_t reindex(Database& database, const RunRow& row, const std::vector<Term>& from,
                const std::vector<Term>& to) {
  int64_t changes = 0;
  for (const Term term : from) {
    if (std::ranges::binary_search(to, term)) continue;
    changes += database.run("DELETE FROM run_index WHERE space = ? AND term = ? AND began_ms = ? AND run = ?",
                            row.space, term, row.began_ms, row.id);
  }
  for (const Term term : to) {
    if (std::ranges::binary_search(from, term)) continue;
    changes +=
        database.run("INSERT INTO run_index VALUES (?, ?, ?, ?)", row.space, term, row.began_ms, row.id);
  }
  return changes;
}

// SQLite finds the pair's place with one descent, however many runs began in that millisecond.
std::optional<Position> seek(Database& database, int64_t space, Term term, Position most) {
  Rows entry = database.query(
      "SELECT began_ms, run FROM run_index WHERE space = ? AND term = ? AND (began_ms, run) <= (?, ?)"
      " ORDER BY began_ms DESC, run DESC",
      space, term, most.began_ms, most.id);
  return entry.next() ? std::optional(Position{entry.integer(0), entry.integer(1)}) : std::nullopt;
}

void check_run_index(Database& database) {
  int64_t entries = 0;
  for (Rows rows = database.query("SELECT * FROM runs"); rows.next();) {
    const RunRow row = RunRow::of(rows);
    for (const Term term : terms_of(row)) {
      if (seek(database, row.space, term, row.position()) != row.position())
        throw Damage(database.path() + ": a run is missing from the index of runs");
      ++entries;
    }
  }
  if (database.integer("SELECT count(*) FROM run_index") != entries)
    throw Damage(database.path() + ": the index of runs has an entry of no run");
}

}  // namespace agentgpu::store

// The table `run_index`, which lists the runs of each *term* in the order of their positions.
//
// A term is the hash of something that runs are selected by: a key, an agent, a label, or nothing. All but
// the key have a second term, together with the ending. They are hashes because only tables' pages are
// scrubbed.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "store/run_row.hpp"

namespace agentgpu::store {

using Term = uint64_t;

Term key_term(std::string_view key);
Term under_way_term();
// The runs with this agent, ending and labels have each of these. An empty agent or ending is any.
std::vector<Term> terms_for(std::string_view agent, std::string_view ending, std::string_view labels);

// Sorted, and each once.
std::vector<Term> terms_of(const RunRow& row);

// Changes a row's entries from one sorted list of terms to another. Returns how many that were.
int64_t reindex(Database& database, const RunRow& row, const std::vector<Term>& from,
                const std::vector<Term>& to);

// The last of a term's positions that is not after `most`.
std::optional<Position> seek(Database& database, int64_t space, Term term, Position most);

// Throws `Damage` unless the index has exactly the entries of the rows.
void check_run_index(Database& database);

}  // namespace agentgpu::store

// Checks a store that no daemon is writing. It changes no file.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "journal/pairing.hpp"
#include "store/sqlite.hpp"

namespace agentgpu::store {

struct Counts {
  uint64_t keys = 0;
  uint64_t payloads = 0;  // A large one counts once, however many pieces it has.
  uint64_t runs = 0;
};

// Throws `Damage` unless the folder's store is intact and goes with that journal.
Counts verify(const std::string& folder, const journal::StorePosition& journal);

// Throws `Damage` with SQLite's first complaint.
void check_integrity(Database& database);

// What the rows of each namespace count against its quota, by its id.
std::map<int64_t, int64_t> count_bytes(Database& database);

int64_t highest_id(Database& database);

}  // namespace agentgpu::store

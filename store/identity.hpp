// Checks that a folder's store and journal belong together.
#pragma once

#include <cstdint>
#include <string>

#include "journal/pairing.hpp"
#include "store/sqlite.hpp"

namespace agentgpu::store {

struct Identity {
  journal::StorePosition mark;  // All 0 if there is no store.
  // The journal's `start` as the last daemon found it. It is accepted until that daemon's first commit for a
  // client, since a crash may have kept the new one from reaching the journal.
  uint64_t earlier_start = 0;
};

// These two change no file.
Identity read_identity(Database& database);
Identity read_identity(const std::string& folder);

// Throws `Damage`, with the cause, unless a crash could have left the two as they are.
void check_pair(const std::string& folder, const journal::StorePosition& journal, const Identity& store);

}  // namespace agentgpu::store

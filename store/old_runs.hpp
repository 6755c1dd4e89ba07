// Completes the rows of format 2, which had no labels, no reason and one row for a whole chat. What they lack
// is in the records of the Python package, which nothing else in the daemon reads.
#pragma once

#include "store/sqlite.hpp"

namespace agentgpu::store {

// In the caller's transaction. It also indexes these rows, and brings the counts of bytes and ids up to date.
void complete_old_runs(Database& database);

}  // namespace agentgpu::store

// The journal's files in PostgreSQL. A file is the list of its writes, and each write is one fenced
// statement.
#pragma once

#include <cstdint>
#include <memory>

#include "cluster/database/connection.hpp"
#include "journal/disk.hpp"

namespace agentgpu::cluster {

// `token` is that of the caller's lease. Its files must not outlive it.
std::unique_ptr<journal::Disk> open_journal_table(Connection connection, int64_t token);

}  // namespace agentgpu::cluster

// Where each term began. By that a machine finds out whether the database has lost commits that it had seen.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cluster/database/connection.hpp"

namespace agentgpu::cluster {

// How much has been committed. Each leader goes on from where the last one ended.
struct Position {
  uint64_t blocks;
  uint64_t store_commits;
};

struct TermStart {
  int64_t number;
  int64_t token;
  Position position;
};

// The most that a machine has been shown, and in which term. All 0 for nothing.
using Seen = TermStart;

// Before the term serves anyone. Returns the latest terms, which end with this one.
std::vector<TermStart> record_term(Connection& connection, int64_t token, const Position& start);

bool is_lost(const Seen& seen, std::span<const TermStart> history);

}  // namespace agentgpu::cluster

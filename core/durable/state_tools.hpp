// Verifies, salvages and copies a journal without a daemon. None of them changes the source.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "journal/disk.hpp"
#include "journal/pairing.hpp"
#include "journal/reader.hpp"

namespace agentgpu::core {

struct Findings {
  uint64_t bytes = 0;
  uint64_t blocks = 0;
  std::vector<std::string> namespaces;
  uint32_t programs = 0;  // Versions.
  uint32_t sessions = 0;
  uint32_t clients = 0;
  journal::StorePosition mark;
  std::optional<journal::TornTail> torn_tail;
  std::vector<std::string> damage;  // What a salvage passed over; the first 100.
  uint64_t dropped_records = 0;     // Intact, but of a program or namespace that was lost.
  uint32_t stopped_sessions = 0;    // Left at the step before a lost one, although later ones are intact.
};

// Recovers as a daemon would. Throws journal::Damage, or std::runtime_error if there is no journal.
Findings verify(journal::Disk& disk);

// Writes a new journal with each session as it was before its first lost step, and no clients. It is empty if
// `from` has none. The pairing is that of the store that goes with it.
Findings salvage(journal::Disk& from, journal::Disk& to, journal::Pairing* pairing = nullptr);

using NewNames = std::map<std::string, std::string, std::less<>>;

// Copies an intact journal block by block, so that its history stays. Namespaces get their new names, every
// client departs, and the copy goes with the store at `mark`.
void copy_renamed(journal::Disk& from, journal::Disk& to, const NewNames& names,
                  const journal::StorePosition& mark);

}  // namespace agentgpu::core

// Reads and writes a `Ledger` on the host, under a sequence lock with one writer.
#pragma once

#include <optional>

#include "shm/atomics.hpp"
#include "shm/policy.hpp"

namespace agentgpu::shm {

inline void write_ledger(Ledger& ledger, const Ledger::Entries& entries) {
  const uint32_t version = load(ledger.version, std::memory_order_relaxed);  // Our own.
  store(ledger.version, version + 1, std::memory_order_relaxed);
  // Pairs with the fence below: who sees a new entry also sees the odd version.
  std::atomic_thread_fence(std::memory_order_release);
  for (size_t i = 0; i < entries.size(); ++i) store(ledger.entries[i], entries[i], std::memory_order_relaxed);
  store(ledger.version, version + 2, std::memory_order_release);  // Pairs with the acquire below.
}

// Nothing if it was being written.
inline std::optional<Ledger::Entries> read_ledger(const Ledger& ledger) {
  const uint32_t version = load(ledger.version, std::memory_order_acquire);
  Ledger::Entries entries;
  for (size_t i = 0; i < entries.size(); ++i) entries[i] = load(ledger.entries[i], std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_acquire);
  if (version % 2 != 0 || load(ledger.version, std::memory_order_relaxed) != version) return std::nullopt;
  return entries;
}

}  // namespace agentgpu::shm

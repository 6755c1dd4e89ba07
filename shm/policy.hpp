// The policy that decides when events run, and the ledger that counts how they fared. docs/gpu/cohorts.md
// explains the terms.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "shm/limits.hpp"

namespace agentgpu::shm {

struct Policy {
  enum class Kind : uint8_t { kEager, kWindow, kCohort };
  static constexpr std::array<std::string_view, 3> kNames{"eager", "window", "cohort"};
  static constexpr int64_t kNoDeadline = -1;

  Kind kind;
  uint32_t min_batch;  // K
  uint32_t max_batch;  // From K to limits::kCohort.
  // δ, from the client's submit. Only `kEager` can do without, and then keeps no ledger.
  int64_t deadline_ns;

  [[nodiscard]] constexpr bool has_deadline() const { return deadline_ns != kNoDeadline; }
  [[nodiscard]] constexpr std::string_view name() const { return kNames.at(static_cast<size_t>(kind)); }
};
inline constexpr Policy kDefaultPolicy{Policy::Kind::kEager, 256, limits::kCohort, Policy::kNoDeadline};

// For one of `Policy::kNames`.
Policy::Kind kind_named(std::string_view name);

// Throws `std::invalid_argument` with the cause.
void check(const Policy& policy);

// Of events alone. The first is the sum of the next five.
enum LedgerEntry : uint8_t {
  kAdmitted,
  kInCohort,  // Started on time, with at least K of its route.
  kFallback,  // Started on time, with fewer.
  kLate,
  kRefusedEvent,
  kWaiting,
  kMarginNs,  // How long before a deadline the scheduler acts.
  kLedgerEntries
};

// Unlike other counters, it is read whole or not at all: see `read_ledger`.
struct Ledger {
  using Entries = std::array<uint64_t, kLedgerEntries>;

  uint32_t version;  // Odd while it is being written.
  Entries entries;
};

}  // namespace agentgpu::shm

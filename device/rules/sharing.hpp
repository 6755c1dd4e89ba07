// What the compiler and the scheduler agree on about shared amounts and the claims on them.
#pragma once

#include <cstdint>

namespace agentgpu::device {

enum class Role : uint8_t { kNone, kAmount, kClaim };

// A role's built-in vars are the first words of its sessions. Rules may set those before `kFirstKept`.
namespace amount_var {
enum Word : uint8_t {
  kFree,
  kPlaces,
  kMost,
  kSpent,
  kUsed,
  kHeld,
  kHolders,
  kGrants,
  kWaiting,
  kWanted,
  kCount,
  kFirstKept = kHeld
};
}  // namespace amount_var

namespace claim_var {
enum Word : uint8_t { kReleased, kGranted, kDenied, kOwned, kCount, kFirstKept = kGranted };
}  // namespace claim_var

// What a claim needs of one amount. The first two are among its settings, so they can't change.
struct NeedEntry {
  uint8_t amount;
  uint8_t size;
  uint8_t used;

  bool operator==(const NeedEntry&) const = default;
};

// The record of a session with a role ends in these; see `AmountLinks` and `ClaimLinks`.
constexpr uint32_t role_words(Role role) { return role == Role::kClaim ? 11 : role == Role::kAmount ? 3 : 0; }

}  // namespace agentgpu::device

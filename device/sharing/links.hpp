// The links that tie amounts and claims together. The journal has none of them: recovery works them out from
// the sessions' vars. A ref of 0 is none here, since pool 0 has no room for links.
#pragma once

#include <array>
#include <cstdint>

#include "device/sessions/session.hpp"

namespace agentgpu::device {

// Of a list of claims, oldest first.
struct ListEnds {
  Ref first;
  Ref last;
};

struct alignas(8) AmountLinks {
  ListEnds blocked;  // The claims that it holds up.
  Ref next_in_bucket;
  uint32_t imaged_round;
  uint32_t row;  // On the status page, counted from 1.
};
static_assert(sizeof(AmountLinks) == 8 * role_words(Role::kAmount));

struct alignas(8) ClaimLinks {
  enum class Phase : uint8_t { kArriving, kWaiting, kHolding, kOver };

  std::array<Links, limits::kNeeds> blocked;  // By need.
  Links line;                                 // Circular, of the waiting claims that need the same amounts.
  Links ready;
  Links owned;
  Ref next_in_bucket;
  Phase phase;
  uint8_t blocked_needs;  // A bit for each of `blocked` that is in use.
  uint8_t moves;          // From one amount that blocks it to another.
  bool leads_line;
  bool is_ready;
  bool is_on_owners_list;
};
static_assert(sizeof(ClaimLinks) == 8 * role_words(Role::kClaim) && limits::kNeeds <= 8);

struct SharingState {
  ListEnds ready;            // The claims whose chances have changed.
  ListEnds of_gone_amounts;  // Never read.
  bool has_work;
};

}  // namespace agentgpu::device

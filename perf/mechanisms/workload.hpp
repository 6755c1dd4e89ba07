// The sessions, the two bodies and the predicate, for a CPU and a GPU alike.
#pragma once

#include <cstdint>

namespace agentgpu::mechanisms {

struct Setting {
  uint32_t sessions;
  uint32_t epochs;
};

inline constexpr uint32_t kEpochsMax = 32;
// So that the scheduler's language, whose 64-bit products saturate, can say the same.
inline constexpr uint32_t kHashMask = 0x7FFF'FFFF;

struct Session {
  uint32_t hash;
  uint32_t tokens;
  uint32_t cost;
  uint32_t path;  // A bit for each body that it has run, the latest lowest.

  bool operator==(const Session&) const = default;
};
static_assert(sizeof(Session) == 16 && kEpochsMax <= 8 * sizeof(Session::path));

enum Body : uint32_t { kModel, kTool };

constexpr Session after(Body body, Session s) {
  if (body == kModel) {
    return {(s.hash * 1'103'515'245 + 12'345) & kHashMask, s.tokens + (s.hash >> 20), s.cost, s.path * 2};
  }
  return {((s.hash ^ s.tokens) * 22'695'477 + 1) & kHashMask, s.tokens, s.cost + (s.hash >> 24),
          s.path * 2 + 1};
}

// The predicate is whether the votes are odd, so that each session can change it.
constexpr uint32_t vote(uint32_t hash) { return hash >> 30; }
constexpr Body body_for(uint32_t votes) { return votes % 2 == 0 ? kModel : kTool; }

// Sessions word by word, as a warp and a vector unit want them.
struct alignas(128) Strip {
  static constexpr uint32_t kSessions = 32;

  [[nodiscard]] constexpr Session get(uint32_t i) const { return {hash[i], tokens[i], cost[i], path[i]}; }
  constexpr void set(uint32_t i, Session s) {
    hash[i] = s.hash;
    tokens[i] = s.tokens;
    cost[i] = s.cost;
    path[i] = s.path;
  }

  uint32_t hash[kSessions];
  uint32_t tokens[kSessions];
  uint32_t cost[kSessions];
  uint32_t path[kSessions];
};

constexpr Session session_at(const Strip* strips, uint32_t i) {
  return strips[i / Strip::kSessions].get(i % Strip::kSessions);
}
constexpr void put_session(Strip* strips, uint32_t i, Session s) {
  strips[i / Strip::kSessions].set(i % Strip::kSessions, s);
}

}  // namespace agentgpu::mechanisms

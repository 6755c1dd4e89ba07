// What a step's rules read and write besides its session's vars. The frames of steps that run side by side
// are interleaved, so that the same word of all of them is one run of memory: a column.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/rules/bytecode.hpp"
#include "device/rules/tables.hpp"
#include "device/team.hpp"

namespace agentgpu::device {

template <uint32_t Stride>
class Frame {
 public:
  AGENTGPU_LANE explicit Frame(int64_t* first) : first_(first) {}
  AGENTGPU_LANE int64_t& operator[](size_t word) const { return first_[word * Stride]; }

 private:
  int64_t* first_;
};

// A team that takes strips has frames for one strip. Any other has one for each step of a round.
template <typename Team>
inline constexpr uint32_t kFrameStride = TakesStrips<Team> ? kStripMax : Team::kSteps;

enum class Outcome : uint8_t { kNotRun, kAwaitsRecord, kNoMatch, kRemained, kEntered, kFaulted };

// One word of a frame: before the rules, where they start; after them, how they ended.
struct RuleProgress {
  uint32_t state;
  Route route;
  Outcome outcome;
  uint8_t moves;

  static constexpr RuleProgress before(uint32_t state, Route route) {
    return {state, route, Outcome::kNoMatch, 0};
  }
  static constexpr RuleProgress from_word(int64_t word) {
    return {static_cast<uint32_t>(word), static_cast<Route>(word >> 32), static_cast<Outcome>(word >> 48),
            static_cast<uint8_t>(word >> 56)};
  }
  [[nodiscard]] constexpr int64_t to_word() const {
    return static_cast<int64_t>(state | uint64_t{route} << 32 | static_cast<uint64_t>(outcome) << 48 |
                                uint64_t{moves} << 56);
  }
};

}  // namespace agentgpu::device

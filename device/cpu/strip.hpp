// Runs the rules of up to kStripMax steps at once, with a processor's vector instructions.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "device/rules/frame.hpp"
#include "device/shard.hpp"

namespace agentgpu::device {

using LaneSet = uint32_t;  // A bit for each.
static_assert(kStripMax == 8 * sizeof(LaneSet));

constexpr LaneSet first_lanes(size_t count) { return ~LaneSet{0} >> (kStripMax - count); }

template <typename Action>
[[gnu::always_inline]] inline void each_lane(LaneSet lanes, Action action) {
  for (; lanes != 0; lanes &= lanes - 1) action(static_cast<uint32_t>(std::countr_zero(lanes)));
}

struct Strip {
  struct Ending {
    LaneSet lanes;
    RuleProgress progress;
  };

  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): the arrays are filled as far as they are used.
  Strip(const Shard& shard, bool with_trail)
      : tables(shard.tables),
        pools(shard.pools),
        columns(shard.scratch->frames.data()),
        keeps_trail(with_trail) {}

  [[nodiscard]] int64_t* frames() const {
    return columns + size_t{bytecode::Operand::kFrameStart} * kStripMax;
  }
  [[nodiscard]] Frame<kStripMax> frame(uint32_t lane) const { return Frame<kStripMax>(frames() + lane); }

  const TablesView& tables;
  const Pool* pools;
  int64_t* columns;  // A word for each lane, numbered as operands are.
  bool keeps_trail;
  LaneSet lanes = 0;  // Those that have rules to run.
  std::array<Step*, kStripMax> steps;

  // Of the lanes that ran together. No lane is in two.
  uint32_t ending_count = 0;
  std::array<Ending, kStripMax> endings;
};

// Runs the rules of a strip's lanes.
using VectorUnit = void (*)(Strip& strip);

// Those that this processor has, the widest first.
std::span<const VectorUnit> vector_units();

}  // namespace agentgpu::device

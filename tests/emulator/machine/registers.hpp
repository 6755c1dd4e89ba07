// A warp's registers. Each has 64 bits a lane, and an instruction reads as many of them as its type says.
//
// Most values are the same in all the lanes that use them. Such a value is kept, and computed with, only
// once.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "tests/emulator/lanes.hpp"
#include "tests/emulator/zeroed.hpp"

namespace agentgpu::emulator {

using Register = uint32_t;
inline constexpr Register kNoRegister = UINT32_MAX;

using Values = std::array<uint64_t, kWarpLanes>;

class Registers {
 public:
  explicit Registers(uint32_t count) : common_(count), values_(make_zeroed<Values>(count)) {}

  // If so, `common` is their value.
  [[nodiscard]] bool is_common(Register r, Lanes lanes) const { return (lanes & ~common_[r].lanes) == 0; }
  [[nodiscard]] uint64_t common(Register r) const { return common_[r].value; }

  void set_common(Register r, Lanes lanes, uint64_t value) {
    Common& common = common_[r];
    if (common.value == value) {
      common = {value, common.lanes | lanes, common.unwritten | lanes};
    } else {
      write_out(r, common.unwritten & ~lanes);
      common = {value, lanes, lanes};
    }
  }

  const Values& read(Register r) {
    write_out(r, common_[r].unwritten);
    common_[r].unwritten = 0;
    return values_[r];
  }

  // The caller sets these lanes, and no others.
  Values& write(Register r, Lanes lanes) {
    common_[r].lanes &= ~lanes;
    common_[r].unwritten &= ~lanes;
    return values_[r];
  }

  [[nodiscard]] uint64_t at(Register r, uint32_t lane) const {
    return has(common_[r].lanes, lane) ? common_[r].value : values_[r][lane];
  }

  // Those of the lanes in which a predicate holds.
  Lanes where(Register r, Lanes lanes) {
    if (is_common(r, lanes)) return common(r) != 0 ? lanes : 0;
    const Values& values = read(r);
    Lanes holds = 0;
    each_lane(lanes, [&](uint32_t lane) { holds |= Lanes{values[lane] != 0} << lane; });
    return holds;
  }

  // After `write`, in case the lanes have all got the same.
  void find_common(Register r, Lanes lanes) {
    const Values& values = values_[r];
    const uint64_t first = values[first_of(lanes)];
    uint64_t differences = 0;
    each_lane(lanes, [&](uint32_t lane) { differences |= values[lane] ^ first; });
    if (differences != 0) return;
    write_out(r, common_[r].unwritten);
    common_[r] = {first, lanes, 0};
  }

 private:
  struct Common {
    uint64_t value = 0;
    Lanes lanes = 0;
    Lanes unwritten = 0;  // Those of them that `values_` is out of date for.
  };

  void write_out(Register r, Lanes lanes) {
    if (lanes == 0) return;
    each_lane(lanes,
              [&values = values_[r], value = common_[r].value](uint32_t lane) { values[lane] = value; });
  }

  std::vector<Common> common_;
  Zeroed<Values> values_;
};

}  // namespace agentgpu::emulator

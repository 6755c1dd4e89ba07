// Which phase of a round an instruction belongs to, by the functions that it was inlined from.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tests/emulator/machine/program.hpp"

namespace agentgpu::kernel_cost {

enum Phase : uint8_t {
  kPoll,
  kAdmit,
  kOrder,
  kFind,
  kGroup,
  kRules,
  kStep,
  kPublish,
  kLog,
  kOther,
  kParking
};
// Parking is no part of a round, and is not counted.
inline constexpr std::array<std::string_view, kParking> kPhaseNames{
    "poll", "admit", "order", "find", "group", "rules", "step", "publish", "log", "other"};

struct Role {
  std::optional<Phase> phase;  // None for code of no one line, which belongs to what surrounds it.
  std::string lines;  // Of the source in device/, outermost first, as in "wave.hpp:25 stepper.hpp:23".
  bool starts_round = false;
  bool reads_slot = false;
};

// By statement. Throws if a function that it goes by is no longer in the kernel.
std::vector<Role> find_roles(const emulator::Program& program);

}  // namespace agentgpu::kernel_cost

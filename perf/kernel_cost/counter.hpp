// Counts what one block does in each round.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <string_view>
#include <vector>

#include "perf/kernel_cost/phases.hpp"
#include "tests/emulator/machine/machine.hpp"

namespace agentgpu::kernel_cost {

enum Count : uint8_t {
  kInstructions,
  kFirstWarpInstructions,
  kBarriers,
  kWarpBarriers,
  kLinesLoaded,
  kLinesStored,
  kTrips,
  kAcquires,
  kCounts
};
inline constexpr std::array<std::string_view, kCounts> kCountNames{"instructions", "first_warp_instructions",
                                                                   "barriers",     "warp_barriers",
                                                                   "lines_loaded", "lines_stored",
                                                                   "trips",        "acquires"};

using Counts = std::array<std::array<uint64_t, kCounts>, kPhaseNames.size()>;

struct Round {
  Counts counts{};
  uint64_t decision_bytes = 0;
};

class Counter final : public emulator::Tracer {
 public:
  // Those since the last call that are complete: each ends where the next begins.
  std::vector<Round> take_rounds();

 private:
  // Trips to the host are counted along the longest chain in which each waits for the one before. A warp
  // waits for a load where it first uses the result, and for a fence or a barrier at once.
  struct Warp {
    Phase phase = kOther;
    uint64_t trips = 0;              // That it has waited for.
    uint64_t trips_asked = 0;        // With those that are under way.
    std::vector<uint64_t> ready_at;  // By register.
  };

  void on_instruction(const emulator::Program& program, uint32_t pc, uint32_t warp,
                      emulator::Lanes lanes) override;
  void on_access(emulator::Region::Kind kind, uint64_t address) override;
  void on_barrier() override;

  void add(Count count);
  uint64_t make_trip();
  void order_with_host();

  std::vector<Role> roles_;
  std::array<Warp, 32> warps_;
  uint64_t trips_ = 0;

  // Of the instruction at hand.
  const emulator::Instruction* instruction_ = nullptr;
  Warp* warp_ = nullptr;
  std::set<uint64_t> lines_;
  bool has_reached_host_ = false;

  Round since_barrier_;
  bool starts_round_ = false;
  std::vector<Round> rounds_;
};

void add_to(Counts& sum, const Counts& counts);

}  // namespace agentgpu::kernel_cost
